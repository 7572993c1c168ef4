import re
import runpy
import sys

import pytest
import torch

from monai_deformaug import DeformationSpace, PADDITTemplate
from tests.support import ROOT, write_decathlon, write_nifti


@pytest.fixture
def run(monkeypatch, capsys):
    def dice_printed_by(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        return float(re.search(r"Dice ([\d.]+)", capsys.readouterr().out)[1])

    return dice_printed_by


@pytest.mark.parametrize("augmentation", ["adveig", "paddit"])
def test_the_decathlon_example_learns(run, populations, tmp_path, monkeypatch, augmentation):
    monkeypatch.setattr("monai_deformaug.registration.space.DEFAULT_STEPS", 20)
    monkeypatch.setattr("monai_deformaug.paddit.template.DEFAULT_STEPS", 1)
    folder = write_decathlon(populations[2][:10], tmp_path)
    assert run("decathlon.py", folder, "--augmentation", augmentation, "--steps", 80, "--fitted", folder / "kept") > 50
    (kept,) = (folder / "kept").iterdir()
    assert len((DeformationSpace if augmentation == "adveig" else PADDITTemplate).load(kept)) == 6


def test_the_slice_example_learns(run, populations, tmp_path):
    for number, case in enumerate(populations[3][:4]):
        heart = (case["label"] > 0).byte()
        for name, values in (("T1", case["image"]), ("FLAIR", heart - case["image"] / 2), ("lesions", heart)):
            write_nifti(values, tmp_path / f"subject{number}_{name}.nii.gz")
    assert run("paddit_slices.py", tmp_path, "--epochs", 40, "--em-steps", 1) > 50


def test_the_accuracy_benchmark_resumes_and_reports_paired_differences(populations, tmp_path, monkeypatch, capsys):
    script, folder = ROOT / "examples" / "benchmarks" / "accuracy", write_decathlon(populations[2][:10], tmp_path)

    def output(*arms):
        monkeypatch.setattr(
            sys,
            "argv",
            list(map(str, [script, folder, tmp_path / "out", "--steps", 10, "--seeds", 0, 1, "--arms", *arms])),
        )
        runpy.run_path(str(script), run_name="__main__")
        return capsys.readouterr().out

    first = output("none", "random")
    monkeypatch.setattr(torch.optim, "Adam", None)
    assert output("none", "random") == first
    none, random = (float(re.search(rf"`{arm}.*?` \| ([\d.]+)", first)[1]) for arm in ("none", "random"))
    mean, low, high = map(float, re.search(r"([-+][\d.]+) \((\S+) to (\S+)\)", first).groups())
    assert low < mean < high and mean == pytest.approx(none - random, abs=0.02)
    assert next((tmp_path / "out").rglob("plot.png")).stat().st_size > 1000
