"""The settings of a segmentation network and its pipeline that follow from the data."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai import transforms
from monai.inferers import SlidingWindowInferer
from monai.utils import ImageMetaKey
from torch import nn

from monai_deformaug.adversarial.weights import unwrapped
from monai_deformaug.bundles.data import draw_cases, split_of
from monai_deformaug.bundles.network import compact_network
from monai_deformaug.data import formats
from monai_deformaug.data.archive import load_tensors, save_tensors
from monai_deformaug.data.files import PathLike, write_file
from monai_deformaug.data.folders import stem_of
from monai_deformaug.data.reading import LoadFilesd
from monai_deformaug.utils.process_group import process_rank
from monai_deformaug.utils.serialization import convert_from_state, convert_to_state, save_as

KEYS = ("image", "label")
_CASES_MEASURED = 10
_LARGEST_PATCH = {2: 128, 3: 96}


@dataclass(frozen=True)
class Plan:
    spacing_mm: Sequence[float] = save_as("spacing_mm")
    roi_size: Sequence[int] = save_as("roi_size")
    in_channels: int = save_as("in_channels")
    num_classes: int = save_as("num_classes")

    @classmethod
    def measure(cls, pool: Sequence[dict[str, Any]]) -> Plan:
        """The median spacing and size of the first images of the pool, and the classes in its labels."""
        load, labelled = transforms.Compose(_loading()), draw_cases(pool, None, 0)
        images = [load({"image": case["image"]})["image"] for case in pool[:_CASES_MEASURED]]
        spacings = np.array([image.pixdim[: image.ndim - 1].tolist() for image in images])
        spacing = np.median(spacings, axis=0)
        shape = np.median(spacings * [image.shape[1:] for image in images], axis=0) / spacing
        roi_size = (shape // 16 * 16).clip(16, _LARGEST_PATCH[len(shape)]).astype(int)
        highest = max(int(load({"label": case["label"]})["label"].max()) for case in labelled)
        return cls(spacing.tolist(), roi_size.tolist(), len(images[0]), highest + 1)

    @classmethod
    def for_training(cls, dataset_dir: PathLike | None, metadata: Mapping[str, Any]) -> Plan:
        """Without a folder, the plan in the bundle's metadata: that of its last training, or of the phantoms."""
        if dataset_dir is None and "plan" in metadata:
            return convert_from_state(cls, metadata["plan"])
        with tempfile.TemporaryDirectory() as scratch:
            return cls.measure(split_of(dataset_dir, scratch)["training"])

    def require_same(self, other: Plan) -> None:
        if self != other:
            raise ValueError("This bundle was trained on your own data. Give --dataset_dir, or use a new copy of it.")

    def preprocessing(self) -> transforms.Compose:
        """Load, orient, resample and z-score. The label may be absent."""
        resample = transforms.Spacingd(KEYS, self.spacing_mm, mode=["bilinear", "nearest"], allow_missing_keys=True)
        return transforms.Compose([*_loading(), resample, _ZScored("image")])

    def padding(self) -> transforms.SpatialPadd:
        """Makes an image at least as large as a patch."""
        return transforms.SpatialPadd(KEYS, self.roi_size)

    def cropper(self) -> transforms.RandCropByPosNegLabeld:
        """One patch, which two times in three is centred on a structure."""
        return transforms.RandCropByPosNegLabeld(KEYS, "label", self.roi_size, pos=2)

    def cropping(self) -> transforms.Compose:
        """`padding` and then `cropper`, for a deformation that does not crop."""
        return transforms.Compose([self.padding(), self.cropper()])

    def intensities(self) -> transforms.Compose:
        """Random changes to a z-scored patch, without which a network learns little from its own labels."""
        return transforms.Compose(
            [
                transforms.RandAdjustContrastd("image", 0.7, (0.7, 1.5), retain_stats=True),
                transforms.RandScaleIntensityd("image", 0.25, 0.7),
                transforms.RandShiftIntensityd("image", 0.2, prob=0.7),
                transforms.RandGaussianNoised("image", 0.7, std=0.12),
            ]
        )

    def network(self) -> nn.Module:
        return compact_network(self.roi_size, self.in_channels, self.num_classes)

    def inferer(self) -> SlidingWindowInferer:
        return SlidingWindowInferer(self.roi_size, sw_batch_size=4, overlap=0.5, mode="gaussian")

    def postprocessing(self, preprocessing: transforms.Compose, output_dir: PathLike) -> transforms.Compose:
        """Write each prediction as a label file on its image's own grid."""
        return transforms.Compose(
            [
                transforms.Invertd("pred", preprocessing, "image", nearest_interp=False),
                transforms.AsDiscreted("pred", argmax=True),
                partial(_save_prediction, Path(output_dir)),
            ]
        )

    def save(self, network: nn.Module, folder: PathLike) -> None:
        """Write ``model.pt`` and ``plan.json``, on the first rank, and describe them in their bundle's metadata."""
        if process_rank() == 0:
            save_tensors(Path(folder, "model.pt"), unwrapped(network).state_dict())
            write_file(Path(folder, "plan.json"), json.dumps(convert_to_state(self), indent=4).encode())
            metadata = Path(folder).resolve().parent / "configs" / "metadata.json"
            if Path(folder).resolve().name == "models" and metadata.exists():
                write_file(metadata, json.dumps(self._described(json.loads(metadata.read_bytes())), indent=4).encode())

    @classmethod
    def load(cls, folder: PathLike, metadata: Mapping[str, Any] | None = None) -> Plan:
        """The plan beside a trained network or, before any training, the one in the bundle's metadata."""
        if Path(folder, "plan.json").exists():
            return convert_from_state(cls, json.loads(Path(folder, "plan.json").read_bytes()))
        if metadata is None or "plan" not in metadata:
            raise _untrained_error(folder)
        return convert_from_state(cls, metadata["plan"])

    def trained_network(self, folder: PathLike, network: nn.Module | None = None) -> nn.Module:
        if not Path(folder, "model.pt").exists():
            raise _untrained_error(folder)
        network = network or self.network()
        network.load_state_dict(load_tensors(Path(folder, "model.pt"), "network"))
        return network

    def _described(self, metadata: dict[str, Any]) -> dict[str, Any]:
        sides, shape = metadata["network_data_format"], ["16*n"] * len(self.roi_size)
        inputs = {str(number): f"z-scored channel {number}" for number in range(self.in_channels)}
        outputs = {str(number): f"class {number}" if number else "background" for number in range(self.num_classes)}
        for entry, channels in ((sides["inputs"]["image"], inputs), (sides["outputs"]["pred"], outputs)):
            entry |= {"num_channels": len(channels), "spatial_shape": shape, "channel_def": channels}
        return metadata | {"plan": convert_to_state(self)}


def _save_prediction(folder: Path, data: dict[str, Any]) -> dict[str, Any]:
    source, label = data["image"].meta[ImageMetaKey.FILENAME_OR_OBJ], data["pred"]
    suffix = formats.written_suffix(source)
    content = formats.encode_whole_numbers(label.cpu().numpy(), label.affine.cpu().numpy(), suffix, "model-labelled")
    write_file(folder / f"{stem_of(source)}_seg{suffix}", content)
    return data


def _untrained_error(folder: PathLike) -> FileNotFoundError:
    return FileNotFoundError(f"'{folder}' holds no trained network. Run configs/train.json first.")


class _ZScored(transforms.MapTransform):
    """Unlike ``NormalizeIntensityd`` it leaves no record, which ``Invertd`` would try to undo on the prediction."""

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        image = data["image"]
        spread, mean = torch.std_mean(image.as_tensor(), tuple(range(1, image.ndim)), correction=0, keepdim=True)
        return data | {"image": (image - mean) / torch.where(spread > 0, spread, 1)}


def _loading() -> list[Any]:
    return [
        LoadFilesd(KEYS, allow_missing_keys=True),
        transforms.Orientationd(KEYS, as_closest_canonical=True, labels=None, allow_missing_keys=True),
    ]
