"""Writes model-made labels for unlabelled images."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from monai.data import MetaTensor, to_affine_nd
from monai.utils import ImageMetaKey, ensure_tuple
from torch import Tensor, nn

from monai_deformaug.data import formats, nifti
from monai_deformaug.data.cases import CaseReader, listed_items
from monai_deformaug.data.files import PathLike, digest_of, write_file
from monai_deformaug.data.folders import MODEL_LABELLED, case_name, file_named
from monai_deformaug.data.images import Image, complete_slice_affine
from monai_deformaug.data.reading import Reader, paths_in
from monai_deformaug.pseudo_labels.sources import Sources
from monai_deformaug.pseudo_labels.teacher import Teacher, prediction_for
from monai_deformaug.pseudo_labels.vetting import trust_in_votes, vetted
from monai_deformaug.registration.space import DeformationSpace
from monai_deformaug.spatial.deformation import Deformation
from monai_deformaug.spatial.grid import Grid
from monai_deformaug.utils.progress import ProgressBar

MANIFEST = "model_labelled.json"


def label_pool(
    space: DeformationSpace | PathLike,
    labelled: Any,
    unlabelled: Any,
    folder: PathLike,
    *,
    transform: Callable[[Any], Any] | None = None,
    predict: Callable[[Tensor], Any] | PathLike | None = None,
    image_keys: Hashable | Sequence[Hashable] = "image",
    label_key: Hashable = "label",
    progress: bool = True,
) -> list[dict[Any, Any]]:
    """Label images by carrying the few true labels onto them, and by a network's predictions if there are any.

    Each label has its image's grid and format. Its name ends in ``_model_labelled``, and ``model_labelled.json`` lists
    it. A file that is not listed there, or that has been edited since, is never replaced.

    Args:
        space: a fitted `DeformationSpace`, or the path of a saved one.
        labelled: data dicts with an image and a label.
        unlabelled: a folder, or a sequence of paths, arrays or data dicts. Any labels in it are ignored.
        folder: where to write.
        transform: the deterministic preprocessing.
        predict: a network or another function, from a batch of one preprocessed image to logits, probabilities or a
            label. Or a folder of predicted labels, on the images' grids and named like them.
        image_keys, label_key: their names in the data dicts.
        progress: whether to show a progress bar.

    Returns:
        A data dict for each image, with its new label's path, ``"model_labelled"`` and a ``"trust"`` from 0 to 1. The
        most trusted come first. Trust ranks the cases of one run, and is no estimate of Dice.
    """
    read, folder = CaseReader(transform, image_keys, label_key), Path(folder)
    known, items = listed_items(labelled, "labelled"), listed_items(unlabelled, "unlabelled")
    sources = Sources(DeformationSpace.resolve(space, "space"), (read(known, index) for index in range(len(known))))
    entries = [read.entry(items, index) for index in range(len(items))]
    files = [_files_of(entry[read.images.image_keys[0]]) for entry in entries]
    stems = [case_name({"image": own}) if own else f"case_{index + 1}" for index, own in enumerate(files)]
    suffixes = [formats.written_suffix(ensure_tuple(own)[0]) if own else nifti.WRITTEN_SUFFIX for own in files]
    paths, listed = [folder / f"{stem}{MODEL_LABELLED}{end}" for stem, end in zip(stems, suffixes)], _listed_in(folder)
    _require_free(paths, listed)
    predicted = _predictor(predict, stems)

    results, read_plain = [], Reader(None, read.images.image_keys[0])
    for index in ProgressBar(range(len(items)), "Labelling", unit="case", disable=not progress):
        name, data = read(items, index, with_label=False)
        image, own = data["image"], read_plain.tensors(entries[index], name)[0]
        votes = sources.votes_on(Image.of(image, name))
        if predicted is None:
            numbers = votes.winners()
            trust = trust_in_votes(votes, numbers, len(sources.classes))
        else:
            try:
                scores = sources.classes.scores_of(predicted(index, image, own).to(image.device))
            except ValueError as error:
                raise ValueError(f"Cannot use the prediction for {name}. {error}") from error
            probabilities, trust = vetted(scores, votes, sources.reliability)
            numbers = probabilities.max(0).indices.byte()
        label = sources.classes.label_of(_regridded(numbers[None], image, own)[0])
        content = formats.encode_whole_numbers(
            label.cpu().numpy(), _affine_of(own).numpy(), suffixes[index], "model-labelled"
        )
        entry = listed.get(paths[index].name, {})
        # Listed first, with the old digest too, so that a kill at any point leaves no file of ours unlisted.
        digests = [hashlib.sha256(content).hexdigest(), *entry.get("sha256", [])[:1]]
        listed[paths[index].name] = {"trust": round(trust, 4), "sha256": digests}
        write_file(folder / MANIFEST, json.dumps({"labelled_by": "model", "files": listed}, indent=1).encode())
        write_file(paths[index], content)
        results.append(entries[index] | {label_key: str(paths[index]), "model_labelled": True, "trust": trust})
    return sorted(results, key=lambda result: -result["trust"])


def _predictor(predict: Any, stems: list[str]) -> Callable[[int, Tensor, Tensor], Tensor] | None:
    """It takes a case's number, its preprocessed image and its original."""
    if predict is None:
        return None
    if callable(predict):
        function = Teacher(predict) if isinstance(predict, nn.Module) else predict
        return lambda index, image, own: prediction_for(image, function)
    if not paths_in(predict):
        raise TypeError(f"predict is a {type(predict).__name__}, but must be a network, a function or a folder.")
    files, read = [file_named(Path(predict), stem, ("", "_seg", "_pred")) for stem in stems], Reader(None, "image")

    def loaded(index: int, image: Tensor, own: Tensor) -> Tensor:
        (values,) = read.tensors(files[index], f"'{files[index]}'")
        Image.of(values, f"'{files[index]}'").require_grid_of(Image.of(own, "its image"))
        return _regridded(values.as_subclass(Tensor), values, image)

    return loaded


def _regridded(values: Tensor, like: Tensor, onto: Tensor) -> Tensor:
    """From the grid of one image to that of another, where preprocessing has made one of the other."""
    rows = [*range(onto.ndim - 1), 3]
    matrix = torch.linalg.solve(_affine_of(like), _affine_of(onto))[rows][:, rows]
    if like.shape[1:] == onto.shape[1:] and torch.allclose(matrix, torch.eye(len(rows)).double(), atol=1e-4):
        return values
    still = Deformation(
        torch.zeros(onto.ndim - 1, *[2] * (onto.ndim - 1)), Grid(onto.shape[1:]), Grid(like.shape[1:]), matrix
    )
    return still.warp(values, "label", "zeros")


def _affine_of(image: Tensor) -> Tensor:
    affine = image.affine if isinstance(image, MetaTensor) else torch.eye(4)
    return complete_slice_affine(to_affine_nd(3, affine.cpu()).double(), image.shape[1:])


def _files_of(image: Any) -> Any:
    """Its path, its list of paths, or None."""
    return image if paths_in(image) else getattr(image, "meta", {}).get(ImageMetaKey.FILENAME_OR_OBJ)


def _listed_in(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / MANIFEST).read_bytes())["files"]) if (folder / MANIFEST).exists() else {}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"'{folder / MANIFEST}' is not a list of model-made labels. Give another folder.") from error


def _require_free(paths: list[Path], listed: Mapping[str, Any]) -> None:
    seen = set()
    for path in paths:
        if path.name.casefold() in seen:
            raise ValueError(f"Two images would both be labelled in '{path}'. Rename one of them.")
        seen.add(path.name.casefold())
        if path.exists() and digest_of([path]) not in listed.get(path.name, {}).get("sha256", []):
            raise FileExistsError(f"'{path}' is your own file, or has been edited. Move it, or give another folder.")
