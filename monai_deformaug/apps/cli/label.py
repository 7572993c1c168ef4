"""``label``: writes model-made labels, by themselves or as part of a new nnU-Net data set."""

from __future__ import annotations

import hashlib
import math
from pathlib import Path

from monai_deformaug.apps.cli.output_folder import require_apart
from monai_deformaug.data import formats
from monai_deformaug.data.files import digest_of, write_file
from monai_deformaug.data.folders import MODEL_LABELLED, DataDict, case_name, labelled_and_not, paired_cases, stem_of
from monai_deformaug.data.nnunet import NnUNetDataset
from monai_deformaug.pseudo_labels.files import label_pool
from monai_deformaug.utils.arguments import checked_number

_WRITTEN = "model_labelled/in_data_set.sha256"


def label(
    folder: Path,
    model: Path,
    output: Path,
    labels: Path | None,
    unlabelled: Path | None,
    keep: float,
    predictions: Path | None,
) -> None:
    (labelled, pool), nnunet = labelled_and_not(folder, labels), NnUNetDataset.at(folder)
    labelled = [case for case in labelled if MODEL_LABELLED not in stem_of(case["label"])]
    pool, keep = paired_cases(unlabelled) if unlabelled else pool, checked_number("--keep", keep, 0, 1)
    if not labelled or not pool:
        raise ValueError(
            f"There are {len(labelled)} image(s) with a label and {len(pool)} without, but both are needed. Labels go "
            "in labelsTr or --labels, and --unlabelled names a folder of other images."
        )
    if nnunet:
        require_apart(output, folder, labelled)
        _require_unedited(output)
        nnunet.copy_originals(labelled, output, overwrite=False)
    results = label_pool(model, labelled, pool, output / "model_labelled" if nnunet else output, predict=predictions)
    print("Trust  Label", *(f"{result['trust']:5.2f}  {Path(result['label']).name}" for result in results), sep="\n")
    print(f"Wrote {len(results)} model-made labels to '{output}'.")
    if nnunet:
        _replace_model_labelled(results[: math.ceil(keep * len(results))], nnunet, output)
        nnunet.complete(output)
        print(f"The {math.ceil(keep * len(results))} most trusted are training cases of the nnU-Net data set there.")


def _model_labelled_in(folder: Path) -> list[Path]:
    return list(folder.glob(f"*{MODEL_LABELLED}*"))


def _require_unedited(output: Path) -> None:
    """A new run replaces the data set's model-made labels, which would lose a user's corrections."""
    written = (output / _WRITTEN).read_bytes().split() if (output / _WRITTEN).exists() else []
    for path in _model_labelled_in(output / "labelsTr"):
        if digest_of([path]).encode() not in written:
            raise FileExistsError(f"'{path}' has been edited. Move it among your own labels, or give another folder.")


def _replace_model_labelled(cases: list[DataDict], nnunet: NnUNetDataset, output: Path) -> None:
    for earlier in [*_model_labelled_in(output / "labelsTr"), *_model_labelled_in(output / "imagesTr")]:
        earlier.unlink()
    digests = []
    for case in cases:
        for name, source in nnunet.files_of(case, case_name(case) + MODEL_LABELLED).items():
            if source.lower().endswith(nnunet.suffix):
                content = Path(source).read_bytes()
            else:
                image = formats.load([Path(source)], keep_dtype=True)
                content = formats.encode(image.numpy(), image.affine.numpy(), nnunet.suffix)
            if name.startswith("labelsTr"):  # listed first, so that a kill leaves none of ours unlisted
                digests.append(hashlib.sha256(content).hexdigest())
                write_file(output / _WRITTEN, "\n".join(digests).encode())
            write_file(output / name, content)
