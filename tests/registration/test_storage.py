import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from monai_deformaug import DeformationSpace, RandEigDeformd, decathlon_split
from tests.support import KEYS, transform_named, write_decathlon


def test_a_loaded_space_draws_the_same_samples(spaces, model, case, tmp_path):
    spaces(model).save(tmp_path / "new folder" / "space.pt")
    given = spaces(model), str(tmp_path / "new folder" / "space.pt")
    assert torch.equal(*(RandEigDeformd(KEYS, s, 1).set_random_state(3)(case)["image"] for s in given))


def test_the_file_names_no_path(populations, tmp_path):
    folder = write_decathlon(populations[2][:3], tmp_path / "patient_smith")
    DeformationSpace.fit(folder, steps=1, progress=False, checkpoint=folder / "a.pt").save(folder / "patient_smith.pt")
    for name in ("a.pt", "patient_smith.pt"):
        assert not any(text in (folder / name).read_bytes() for text in (b"patient_smith", b"case_1"))


def test_an_interrupted_save_leaves_the_old_file_whole(space, tmp_path, monkeypatch):
    path = tmp_path / "space.pt"
    space.save(path)
    before = path.read_bytes()

    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupted)
    with pytest.raises(KeyboardInterrupt):
        space.save(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_bad_files_are_named(space, tmp_path):
    path = tmp_path / "space.pt"
    with pytest.raises(FileNotFoundError, match=r"no file.*space\.pt"):
        DeformationSpace.load(path)
    space.save(path)
    whole, content = path.read_bytes(), torch.load(path)
    for damaged in (whole[: len(whole) // 2], b"", b"some text"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"space\.pt' is truncated"):
            DeformationSpace.load(path)
    for saved, message in [
        ({"weight": torch.ones(1)}, "not written by monai_deformaug"),
        (content | {"version": 99}, "version 99.*Upgrade"),
        (content | {"kind": "checkpoint"}, "holds a checkpoint"),
        (content | {"state": {}}, "damaged"),
    ]:
        torch.save(saved, path)
        with pytest.raises(ValueError, match=rf"space\.pt.*{message}"):
            DeformationSpace.load(path)


def test_loading_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(MakesAFolder(), tmp_path / "space.pt")
    with pytest.raises(ValueError, match="not a saved DeformationSpace"):
        DeformationSpace.load(tmp_path / "space.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
def test_scored_cases_stay_out_of_the_pool(populations, tmp_path, encoding):
    write_decathlon(populations[2][:10], tmp_path)
    if encoding:
        cases = [{"image": f"./imagesTr/case_{n}.nii.gz", "label": f"./labelsTr/case_{n}.nii.gz"} for n in range(1, 11)]
        text = json.dumps({"training": cases, "test": ["./imagesTs/unlabelled.nii.gz"]})
        (tmp_path / "dataset.json").write_text(text, encoding)
    split = decathlon_split(tmp_path)
    assert [len(split[name]) for name in ("training", "validation", "test")] == [6, 2, 2]
    assert len({case["image"] for cases in split.values() for case in cases}) == 10
    assert split == decathlon_split(tmp_path) != decathlon_split(tmp_path, seed=1)


def test_a_broken_datalist_is_named(tmp_path):
    (tmp_path / "dataset.json").write_text('{"training": [')
    with pytest.raises(ValueError, match=r"dataset\.json' is not a Decathlon datalist"):
        DeformationSpace.fit(tmp_path)


def test_damage_anywhere_in_a_file_is_refused_or_harmless(space, tmp_path):
    path, random, refused = tmp_path / "space.pt", np.random.default_rng(0), 0
    space.save(path)
    whole = path.read_bytes()
    for start in random.integers(len(whole) - 512, size=40):
        path.write_bytes(whole[:start] + random.bytes(512) + whole[start + 512 :])
        try:
            DeformationSpace.load(path).save(path)
        except ValueError as error:
            refused += "space.pt' is truncated, damaged" in str(error)
        else:
            assert path.read_bytes() == whole
    assert refused > 35


def test_a_model_that_is_not_finite_is_an_error_and_never_a_skip(name, space, template, case, tmp_path):
    if name == "RandAdvAffine":
        pytest.skip("it has no model")
    broken = pickle.loads(pickle.dumps(template if name == "PADDIT" else space))
    broken.predictor.stages[-1].heads[0].bias.fill_(torch.nan)
    with pytest.raises(ValueError, match="not finite"):
        transform_named(name, broken)(case)
    broken.save(tmp_path / "broken.pt")
    with pytest.raises(ValueError, match=r"broken\.pt' is damaged.*not finite"):
        type(broken).load(tmp_path / "broken.pt")


def test_a_save_removes_what_a_killed_save_of_that_file_left(space, tmp_path, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr(os, "replace", lambda *_: None)
        killed.setattr(Path, "unlink", lambda *_, **__: None)
        space.save(tmp_path / "space.pt")
    assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]
    space.save(tmp_path / "space.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["space.pt"]
