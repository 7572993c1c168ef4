"""The methods that need only a fitted model, by the names that the command line and the preview use."""

from __future__ import annotations

from typing import Any

from monai_deformaug.data.files import PathLike
from monai_deformaug.paddit.template import PADDITTemplate
from monai_deformaug.registration.fitted_model import FittedModel, load_one_of
from monai_deformaug.registration.space import DeformationSpace
from monai_deformaug.transforms.dictionary import RandDeformd
from monai_deformaug.utils.arguments import checked_choice


def named_methods() -> dict[str, Any]:
    return {subclass.method_name: subclass for subclass in RandDeformd.__subclasses__() if subclass.method_name}


def load_model(model: FittedModel | PathLike) -> FittedModel:
    return model if isinstance(model, FittedModel) else load_one_of(model, DeformationSpace, PADDITTemplate)


def transform_for(model: FittedModel, method: str | None) -> RandDeformd:
    """It always deforms ``"image"`` and, if there is one, ``"label"``."""
    methods, default = named_methods(), "paddit" if isinstance(model, PADDITTemplate) else "stat"
    method = default if method is None else checked_choice("method", method, methods)
    try:
        return methods[method](["image", "label"], model, prob=1, allow_missing_keys=True)
    except TypeError as error:
        raise ValueError(f"The method {method} cannot use a {type(model).__name__}: {error}") from error
