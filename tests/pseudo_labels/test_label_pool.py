import json

import nibabel
import numpy as np
import pytest
import torch
from monai import transforms as mt

from monai_deformaug import label_pool
from monai_deformaug.apps.cli.main import main
from monai_deformaug.pseudo_labels.classes import Classes
from tests.support import KEYS, dice, images_of, with_values, write_decathlon, write_nifti


def labels_in_order(results):
    ordered = sorted(results, key=lambda result: result["label"])
    return [torch.from_numpy(nibabel.load(result["label"]).get_fdata())[None] for result in ordered]


@pytest.fixture
def run(space, labelled, pool, tmp_path):
    def results(known=labelled, cases=pool, **options):
        return label_pool(space, known, images_of(cases), tmp_path / "made", progress=False, **options)

    return results


def test_several_labels_do_better_than_one_and_a_stranger_comes_last(run, labelled, pool):
    one, three = (
        [*map(dice, labels_in_order(run(known)), (c["label"] for c in pool))] for known in (labelled[:1], labelled)
    )
    assert np.mean(three) > max(np.mean(one), 85)
    results = run(cases=[with_values(pool[0], image=torch.rand(1, 48, 56)), *pool[1:]])
    assert results[-1]["label"].endswith("case_1_model_labelled.nii.gz") and results[-1]["trust"] < results[-2]["trust"]


def test_a_stray_part_is_dropped_and_a_poor_prediction_ranks_last(run, pool, oracle):
    def spoil(label, number):
        label[40:45, 3:9] = 3
        return label.roll(6, 1) if number == 2 else label

    results = run(predict=oracle(pool, spoil))
    assert "case_3" in results[-1]["label"]
    for number, label in enumerate(labels_in_order(results)):
        assert number == 2 or torch.equal(label, pool[number]["label"])


@pytest.mark.parametrize("num_labelled", [1, 3])
def test_lesions_twin_organs_and_absences_are_left_as_the_network_has_them(run, populations, oracle, num_labelled):
    cases = []
    for number, case in enumerate(populations[2][:8]):
        label, generator = case["label"].as_tensor().clone(), torch.Generator().manual_seed(number)
        label[label == 1], label[label == 3] = (0 if number == 5 else 1), 2
        label[:, 34:40, 8:14] = label[:, 34:40, 42:48] = 3
        for row, column in torch.randint(6, 42, (5, 2), generator=generator).tolist():
            label[:, row : row + 2, column : column + 2] = 4
        cases.append(with_values(case, label=label))
    made = labels_in_order(run(cases[:num_labelled], cases[3:], predict=oracle(cases, num_classes=5)))
    assert all(torch.equal(label, case["label"]) for label, case in zip(made, cases[3:], strict=True))


def test_labels_lie_on_the_files_own_grids_whatever_the_preprocessing(space, populations, tmp_path):
    cases = [mt.Orientationd(KEYS, "PL", labels=None)(case) for case in populations[2][:5]]
    data = write_decathlon(cases, tmp_path / "data")
    files = [{key: str(data / f"{key}sTr" / f"case_{number}.nii.gz") for key in KEYS} for number in range(1, 6)]
    steps = [mt.Orientationd(KEYS, "RA", labels=None), mt.Spacingd(KEYS, (3, 3), mode=["bilinear", "nearest"])]
    results = label_pool(space, files[:3], files[3:], tmp_path / "made", transform=mt.Compose(steps), progress=False)
    for result in results:
        made, true = nibabel.load(result["label"]), nibabel.load(result["image"].replace("imagesTr", "labelsTr"))
        np.testing.assert_allclose(made.affine, true.affine, atol=1e-4)
        assert dice(made.get_fdata(), true.get_fdata()) > 80 and result["model_labelled"]
        assert made.header["descrip"] == b"model-labelled"


def test_the_command_vets_another_trainers_predictions_and_never_replaces_a_correction(space, populations, tmp_path):
    data, out = write_decathlon(populations[2][:5], tmp_path / "data"), tmp_path / "made"
    space.save(tmp_path / "space.pt")
    for number in (4, 5):
        (data / "labelsTr" / f"case_{number}.nii.gz").unlink()
        guess = populations[2][number - 1]["label"].clone()
        guess[0, 40:45, 3:9] = 2
        write_nifti(guess, tmp_path / "guesses" / f"case_{number}.nii.gz")
    command = list(map(str, ["label", data, tmp_path / "space.pt", out, "--predictions", tmp_path / "guesses"]))
    assert main(command) == main(command) == 0
    first, second = sorted(out.glob("*.nii.gz"))
    assert np.array_equal(nibabel.load(first).get_fdata(), populations[2][3]["label"][0])
    assert sorted(json.loads((out / "model_labelled.json").read_text())["files"]) == [first.name, second.name]
    corrected = write_nifti(populations[2][0]["label"], second).read_bytes()
    assert main(command) == 1 and second.read_bytes() == corrected
    second.unlink()
    write_nifti(mt.Flip(0)(guess), tmp_path / "guesses" / "case_5.nii.gz")
    assert main(command) == 1 and not second.exists()


def test_bad_input_is_named(run, labelled):
    with pytest.raises(ValueError, match="case 1 is among the labelled cases, but has no label"):
        run(images_of(labelled))
    with pytest.raises(ValueError, match="values between classes"):
        run([with_values(labelled[0], label=labelled[0]["label"] / 2)])
    with pytest.raises(ValueError, match=r"prediction for case 1.*must end in the image's"):
        run(predict=lambda image: image[..., :5])
    with pytest.raises(FileNotFoundError, match="has no file named case_1"):
        run(predict="nowhere")


@pytest.mark.parametrize("as_probabilities", [False, True])
@pytest.mark.parametrize("form", ["numbers with gaps", "one-hot", "regions", "binary"])
def test_a_right_prediction_gives_the_label_back_in_its_own_form(case, form, as_probabilities):
    numbers = case["label"].as_tensor()
    label = {
        "numbers with gaps": 2 * numbers,
        "one-hot": torch.cat([numbers == value for value in range(4)]).float(),
        "regions": torch.cat([numbers >= value for value in (1, 2, 3)]),
        "binary": (numbers > 0).short(),
    }[form]
    channels = torch.cat([label == value for value in range(7)]) if form == "numbers with gaps" else label
    logits = 5.3 * channels.float() - 2.6
    probabilities = logits.sigmoid() if form in ("regions", "binary") else logits.softmax(0)
    classes = Classes([label])
    restored = classes.label_of(classes.scores_of(probabilities if as_probabilities else logits).argmax(0))
    assert torch.equal(restored, label) and restored.dtype == label.dtype
