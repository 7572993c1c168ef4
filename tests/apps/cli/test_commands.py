from contextlib import contextmanager

import pytest
from matplotlib.image import imread

from monai_deformaug import DeformationSpace, PADDITTemplate
from monai_deformaug.apps.cli.main import main


@pytest.mark.parametrize(("model", "model_class"), [("svf", DeformationSpace), ("paddit", PADDITTemplate)])
def test_fit_saves_a_model_and_never_replaces_one_unasked(run, data, tmp_path, model, model_class):
    output = tmp_path / "models" / "fitted.pt"
    assert run("fit", data, output, "--model", model, "--steps", 1) is None
    assert len(model_class.load(output)) == 3 and list(output.parent.iterdir()) == [output]
    assert "fitted.pt' exists. Pass --overwrite" in run("fit", data, output)
    assert "absent' is not a folder" in run("fit", tmp_path / "absent", output, "--overwrite")


def test_preview_saves_a_picture(run, data, saved, tmp_path):
    files = data / "imagesTr" / "case_1.nii.gz", "--label", data / "labelsTr" / "case_1.nii.gz"
    assert run("preview", saved, *files, "--output", tmp_path / "look.png") is None
    assert imread(tmp_path / "look.png").std() > 0.1
    assert "look.png' exists" in run("preview", saved, *files, "--output", tmp_path / "look.png")


def test_check_prints_a_row_for_each_case_and_saves_the_sheet(data, saved, tmp_path, capsys):
    assert main(["check", str(data), str(saved), "--output", str(tmp_path / "sheet.png")]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[:2] for line in lines[1:4]] == [[f"case_{n}.nii.gz", "good"] for n in (1, 2, 3)]
    assert lines[5].startswith("Good") and imread(tmp_path / "sheet.png").std() > 0.1


def test_bundles_are_listed_and_never_copied_over_anything(run, data, capsys):
    main(["bundle"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == [
        "pool",
        "stat",
        "adveig",
        "paddit",
        "spleen",
        "brats",
    ]
    assert "exists" in run("bundle", "stat", data)


@pytest.mark.parametrize(
    ("command", "limit", "place"),
    [("fit", 100, "temporary"), ("fit", 100_000, "out"), ("augment", 10_500, "out"), ("preview", 20_000, "out")],
)
def test_a_full_disk_is_one_line_that_names_the_place(run, data, saved, tmp_path, monkeypatch, command, limit, place):
    resource = pytest.importorskip("resource")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    arguments = {
        "fit": [data, tmp_path / "out" / "new.pt", "--steps", 1],
        "augment": [data, saved, tmp_path / "out", "--copies", 20],
        "preview": [saved, data / "imagesTr" / "case_1.nii.gz", "--output", tmp_path / "out" / "look.png"],
    }[command]
    with full_disk(resource, limit):
        message = run(command, *arguments)
    assert message.startswith(f"monai-deformaug: Could not write to '{tmp_path / place}")
    assert not list(tmp_path.rglob("*.partial"))


@contextmanager
def full_disk(resource, limit):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
