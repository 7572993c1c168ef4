import json
import subprocess
import sys
import traceback

import nibabel
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser, ConfigWorkflow, ckpt_export, load, run, verify_net_in_out
from monai.transforms import Orientationd

from monai_deformaug import RandStatDeformd
from monai_deformaug.bundles.catalogue import BUNDLES, copy_out
from tests.support import KEYS, dice, write_decathlon, write_nifti

pytest.importorskip("ignite")


@pytest.fixture
def data(populations, tmp_path):
    return write_decathlon([Orientationd(KEYS, "LP")(case) for case in populations[2][:10]], tmp_path / "data")


@pytest.mark.parametrize("bundle", BUNDLES)
def test_a_bundle_trains_evaluates_and_infers(bundle, data, tmp_path, monkeypatch):
    copy_out(bundle, tmp_path / bundle)
    monkeypatch.chdir(tmp_path / bundle)
    options = {"steps": 1, "num_draws": 8} if bundle == "paddit" else {"steps": 20}
    run(config_file="configs/train.json", dataset_dir=str(data), steps=110, learning_rate=0.01, fit_options=options)
    run(config_file="configs/evaluate.json", dataset_dir=str(data))
    assert float((tmp_path / bundle / "eval" / "metrics.csv").read_text().split(",")[1]) > 0.5
    run(config_file="configs/inference.json", images_dir=str(data / "imagesTr"))
    predicted, label = nibabel.load("eval/case_1_seg.nii.gz"), nibabel.load(data / "labelsTr" / "case_1.nii.gz")
    np.testing.assert_allclose(predicted.affine, label.affine, atol=1e-4)
    assert dice(predicted.get_fdata(), label.get_fdata()) > 50


def test_a_trained_bundle_passes_monais_own_tools(populations, tmp_path, monkeypatch):
    """On 3D data with two classes, which is not what its metadata begins with."""
    cases = [case | {"label": (case["label"] > 0).byte()} for case in populations[3][:7]]
    data, root = write_decathlon(cases, tmp_path / "data"), tmp_path / "bundles" / "mine"
    copy_out("pool", root)
    monkeypatch.chdir(root)
    files = {"config_file": "configs/inference.json", "meta_file": "configs/metadata.json"}
    verify_net_in_out("network_def", device="cpu", **files)
    run(config_file="configs/train.json", dataset_dir=str(data), labels=2, steps=2, fit_options={"steps": 1})
    verify_net_in_out("network_def", device="cpu", **files)
    ckpt_export("network_def", "models/model.ts", "models/model.pt", **files)
    for kind, name in (("train", "train"), ("infer", "inference"), ("infer", "evaluate")):
        workflow = ConfigWorkflow(f"configs/{name}.json", workflow_type=kind, fit_options={"steps": 1})
        workflow.initialize()
        assert workflow.check_properties() == []
    with pytest.raises(RuntimeError) as raised:
        run(config_file="configs/train.json")
    assert "trained on your own data" in "".join(traceback.format_exception(raised.value))
    monkeypatch.chdir(tmp_path)
    loaded, patch = load("mine", bundle_dir=root.parent, device="cpu").eval(), torch.rand(1, 1, 16, 16, 16)
    torch.testing.assert_close(loaded(patch), torch.jit.load(root / "models" / "model.ts").eval()(patch))


def test_two_ranks_train_a_bundle_on_generated_phantoms(tmp_path):
    copy_out("adveig", tmp_path)
    launch = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    configs = ["--config_file", "['configs/train.json','configs/multi_gpu_train.json']"]
    settings = ["--steps", "4", "--fit_options", "{'steps': 4}", "--use_gpu", "False"]
    command = [sys.executable, "-m", *launch, "-m", "monai.bundle", "run", *configs, *settings]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8", timeout=300)
    assert result.returncode == 0, result.stderr
    assert sorted(path.name[:5] for path in (tmp_path / "models").iterdir()) == ["model", "plan.", "space"]


@pytest.mark.parametrize(
    ("overlay", "first"), [("spleen", "deterministic_transforms"), ("brats", "preprocessing_transforms")]
)
def test_an_overlay_takes_over_the_crop_and_keeps_validation_out_of_the_pool(overlay, first, populations, tmp_path):
    files = [str(write_nifti(case["image"], tmp_path / f"{n}.nii")) for n, case in enumerate(populations[2][:13])]
    host = {
        "images": files,
        "train_datalist": [{"image": file} for file in files[:4]],
        "ckpt_dir": str(tmp_path),
        "device": "cpu",
        "train": {
            first: [{"_target_": "LoadImaged", "keys": KEYS, "ensure_channel_first": True}],
            "random_transforms": [{"_target_": "RandSpatialCropd", "keys": KEYS, "roi_size": 16}],
            "preprocessing": {"_target_": "Compose", "transforms": []},
        },
    }
    (tmp_path / "train.json").write_text(json.dumps(host))
    copy_out(overlay, tmp_path / "overlay.json")
    parser = ConfigParser(
        ConfigParser.load_config_files([str(tmp_path / "train.json"), str(tmp_path / "overlay.json")])
    )
    parser.update(parser.get() | {"fit_options": {"steps": 1}})
    _, added, *_ = parser.get_parsed_content("train#preprocessing").transforms
    assert isinstance(added, RandStatDeformd) and len(added.sampler.space) == 4 and added.patches is not None
