"""The code in the README and the manual runs."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from monai_deformaug.apps.cli.main import main
from monai_deformaug.data.phantoms import make_phantoms
from tests.support import ROOT, write_decathlon, write_nifti


@pytest.fixture(autouse=True)
def beside_data(tmp_path, monkeypatch):
    monkeypatch.setattr("monai_deformaug.registration.space.DEFAULT_STEPS", 20)
    monkeypatch.setattr("monai_deformaug.paddit.template.DEFAULT_STEPS", 1)
    monkeypatch.chdir(write_decathlon(make_phantoms(6), tmp_path / "data").parent)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def names_after(page):
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)
    return names


@pytest.mark.parametrize("page", ["README.md", "docs/reference.md", "docs/new-method.md"])
def test_python_blocks(page):
    case = {"image": "data/imagesTr/case_1.nii.gz", "label": "data/labelsTr/case_1.nii.gz"}
    sample = names_after(page)["train_transforms"](case)
    image = (sample[0] if isinstance(sample, list) else sample)["image"]
    assert any("Deformd" in operation["class"] for operation in image.applied_operations)


def test_the_recipes_run_as_a_script_under_the_default_start_method():
    shorten_fit = "import monai_deformaug.registration.space\nmonai_deformaug.registration.space.DEFAULT_STEPS = 20\n"
    Path("recipes.py").write_text(shorten_fit + "".join(blocks("docs/recipes.md", "python")), "utf-8")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    command = [sys.executable, "recipes.py"]
    result = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", timeout=300)
    assert result.returncode == 0, result.stderr[-4000:]
    assert result.stderr.count("Training the predictor:   0%") == 1  # No worker repeated the fit.


def test_a_new_method_takes_under_thirty_lines():
    (block,) = blocks("docs/new-method.md", "python")
    assert len(block.splitlines()) < 30


def test_the_tutorial_learns():
    assert names_after("docs/tutorial.md")["dice"].aggregate() > 0.8


def test_commands(monkeypatch):
    write_nifti(make_phantoms(1, seed=1)[0]["image"], Path("new", "other.nii.gz"))
    for line in "".join(blocks("docs/command-line.md", "bash")).splitlines():
        program, *arguments = shlex.split(line)
        if program == "cd":
            monkeypatch.chdir(*arguments)
        elif program == "python":
            monkeypatch.setattr(sys, "argv", arguments[1:])
            runpy.run_module(arguments[1], run_name="__main__")
        else:
            assert main(arguments) == 0
    assert len(list(Path("eval").glob("*_seg.nii.gz"))) == 6 and len(list(Path("../augmented").glob("*/*"))) == 60


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (page, anchor)
