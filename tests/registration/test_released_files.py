"""Files that released versions wrote open whole. tests/released/make_files.py made them."""

import shutil

import pytest
import torch
from monai.data import MetaTensor

from monai_deformaug import PADDIT, Deformation, DeformationSpace, PADDITTemplate, RandEigDeform, RandStatDeform
from monai_deformaug.registration.predictor import Predictor
from tests.released.make_files import narrow_predictor
from tests.support import ROOT

FORMAT_3 = ROOT / "tests" / "released" / "format_3"


@pytest.fixture(params=[1, 2, 3], ids="format {}".format)
def folder(request):
    folder = ROOT / "tests" / "released" / f"format_{request.param}"
    assert torch.load(folder / "space_2d.pt")["version"] == request.param
    return folder


def expected_of(folder, name):
    expected = torch.load(folder / "expected.pt")[name]
    return expected, [MetaTensor(image, expected["affine"]) for image in expected["images"]]


def tensors_in(value):
    if isinstance(value, dict):  # thumbnails of the scans only served to recognise them, as the samples test
        return [tensor for name, part in value.items() if name != "thumbnails" for tensor in tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []


@pytest.mark.parametrize("name", ["space_2d", "space_3d", "template", "pairwise"])
def test_a_model_gives_what_its_release_gave_also_when_saved_again(folder, name, tmp_path):
    if name == "pairwise" and folder != FORMAT_3:
        pytest.skip("before format 3, every space was pairwise")
    model_class, (expected, images) = (
        PADDITTemplate if name == "template" else DeformationSpace,
        expected_of(folder, name),
    )
    model_class.load(folder / f"{name}.pt").save(tmp_path / "again.pt")
    old, new = (tensors_in(torch.load(path)) for path in (folder / f"{name}.pt", tmp_path / "again.pt"))
    assert all(any(torch.equal(tensor, kept) for kept in new) for tensor in old)
    model = model_class.load(tmp_path / "again.pt")
    assert len(model) == 4 and str(model.report).startswith(expected["report"])
    registered = (
        model.register(images[-1]) if name == "template" else model.register(*images[-2:], detail=folder == FORMAT_3)
    ).displacement
    # Poses are searched for differently now, and voxels of the tiny volumes are 16 mm wide.
    assert (registered - expected["registered"]).norm(dim=0).mean() < (0.3 if name == "space_3d" else 0.1)
    if name != "template":
        ours, theirs = (Deformation(u).warp(images[-2]) - images[-1] for u in (registered, expected["registered"]))
        assert ours.norm() < 1.05 * theirs.norm()
    transform_class, options = (PADDIT, {"time": 1}) if name == "template" else (RandEigDeform, {"r": 3})
    transform = transform_class(model, 1, padding_mode="background" if folder == FORMAT_3 else "border", **options)
    # A seed gives other samples in each release, so the released one has to be among many.
    transform.set_random_state(0).sampler.lattice = model.flow.grid  # The nodes that those releases integrated on.
    error = min((transform(images[0]) - expected["sample"]).norm() for _ in range(20 if name == "template" else 200))
    assert error < (0.2 if name == "space_3d" else 0.05) * (images[0] - expected["sample"]).norm()


def test_a_template_keeps_its_image_and_sigma(folder):
    template, (expected, _) = PADDITTemplate.load(folder / "template.pt"), expected_of(folder, "template")
    torch.testing.assert_close((template.image.as_tensor(), template.sigma), (expected["image"], expected["sigma"]))


def test_a_space_serves_the_stat_transform(folder, recwarn):
    image = expected_of(folder, "space_2d")[1][-1]
    transform = RandStatDeform(folder / "space_2d.pt", 1, appearance=1).set_random_state(0)
    assert not torch.equal(transform(image), image) and transform.counts["deformed"] == 1
    assert any("without its pool's poses" in str(w.message) for w in recwarn) == (folder.name == "format_1")


def test_a_checkpoint_resumes_unless_it_is_longer_than_the_fit(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Predictor, "untrained", classmethod(narrow_predictor))
    options = {"checkpoint": shutil.copy(folder / "checkpoint.pt", tmp_path), "seed": 0, "progress": False}
    images = expected_of(folder, "space_2d")[1][:4]
    with pytest.raises(ValueError, match="differs in: steps"):
        DeformationSpace.fit(images, steps=100, **options)
    resumed, saved = DeformationSpace.fit(images, steps=200, **options), DeformationSpace.load(folder / "space_2d.pt")
    torch.testing.assert_close(resumed.predictor.state_dict(), saved.predictor.state_dict(), atol=0, rtol=0)


def list_keys(value, prefix=""):
    if not isinstance(value, dict):
        return {prefix}
    return {path for key, item in value.items() for path in list_keys(item, f"{prefix}/{key}")}


@pytest.mark.parametrize("name", ["space_2d", "pairwise", "template"])
def test_saved_keys_are_those_of_format_3(name, tmp_path):
    released_path = FORMAT_3 / f"{name}.pt"
    (PADDITTemplate if name == "template" else DeformationSpace).load(released_path).save(tmp_path / "saved.pt")
    assert list_keys(torch.load(tmp_path / "saved.pt")) == list_keys(torch.load(released_path))


def test_a_template_checkpoint_resumes_to_the_released_template(tmp_path, monkeypatch):
    monkeypatch.setattr(Predictor, "untrained", classmethod(narrow_predictor))
    checkpoint = shutil.copy(FORMAT_3 / "template_checkpoint.pt", tmp_path)
    images = expected_of(FORMAT_3, "template")[1][:4]
    resumed = PADDITTemplate.fit(images, steps=1, num_draws=8, checkpoint=checkpoint, seed=0, progress=False)
    assert torch.equal(resumed.bank.draws, PADDITTemplate.load(FORMAT_3 / "template.pt").bank.draws)
