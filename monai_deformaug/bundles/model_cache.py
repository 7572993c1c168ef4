"""Fits a model the first time, and loads it after that for as long as the data and the settings stay the same."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_deformaug.data.files import PathLike, digest_of
from monai_deformaug.data.images import Image, as_tensor
from monai_deformaug.data.migrations import VERSION
from monai_deformaug.data.reading import Reader, paths_in
from monai_deformaug.paddit.template import PADDITTemplate
from monai_deformaug.registration.pool import checked_pool
from monai_deformaug.registration.space import DeformationSpace
from monai_deformaug.utils.arguments import checked_choice
from monai_deformaug.utils.process_group import ProcessGroup

_KINDS: dict[str, Any] = {"space": DeformationSpace, "template": PADDITTemplate}
_WITHOUT_EFFECT = ("progress", "device", "distributed", "checkpoint")


def fit_once(
    kind: str,
    images: Any,
    folder: PathLike,
    transform: Callable[[Any], Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> DeformationSpace | PADDITTemplate:
    """A model of these images, kept in ``folder`` and fitted only if it is not there. An interrupted fit resumes.

    The file's name is a digest of the options, of the images' bytes, and of what ``transform`` makes of the first.

    Args:
        kind: ``"space"`` or ``"template"``.
        images: whatever ``fit`` takes.
        folder: where to keep the model.
        transform: the deterministic preprocessing.
        options: the other arguments of ``fit``.
    """
    model_class, options = _KINDS[checked_choice("kind", kind, _KINDS)], {"seed": 0, **(options or {})}
    items, reader = checked_pool(images), Reader(transform, options.get("image_keys", "image"))
    settings = {name: value for name, value in options.items() if name not in _WITHOUT_EFFECT}
    effect = _summary(reader(reader.item_of(items, 0), "images[0]"))
    identity = [
        VERSION,
        effect,
        settings,
        [_digest(reader.item_of(items, index), reader) for index in range(len(items))],
    ]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True, default=repr).encode()).hexdigest()
    path = Path(folder, f"{kind}-{digest[:16]}.pt")
    is_saved = path.exists()
    if options.get("distributed"):  # a rank that has the file would never join the others' fit
        options["distributed"] = ProcessGroup.join((path.name, is_saved)).size > 1
    if is_saved:
        return model_class.load(path)
    checkpoint = path.with_suffix(".checkpoint")
    model = model_class.fit(items, transform=transform, **{"checkpoint": checkpoint} | options)
    model.save(path)
    checkpoint.unlink(missing_ok=True)
    return model


def _digest(item: Any, reader: Reader) -> Any:
    if isinstance(item, Mapping):
        return {str(key): _digest(value, reader) for key, value in item.items() if key in reader.keys_read}
    if not isinstance(item, torch.Tensor | np.ndarray):
        paths = [path.expanduser() for path in paths_in(item)]
        return digest_of(paths) if paths else repr(item)
    values = as_tensor(item, "An image").as_subclass(torch.Tensor).detach().to("cpu", torch.float64)
    affine = item.affine.tolist() if hasattr(item, "affine") else None
    return [values.shape, affine, hashlib.sha256(values.contiguous().numpy().data).hexdigest()]


def _summary(image: Image) -> list[Any]:
    """Rounded, because the last bits of a preprocessed image depend on the number of threads."""
    values = image.values.double().nan_to_num(0, 0, 0).flatten(1)
    scale = float(values.abs().max()) or 1.0
    axes = image.grid.axes.flatten() if image.has_affine else ()
    figures = [*(values.mean(1) / scale), *(values.std(1) / scale), *axes]
    return [image.shape, f"{scale:.3g}", [round(1000 * float(figure)) for figure in figures]]
