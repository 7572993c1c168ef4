"""Explicit file keys for dataclasses, so that renaming an attribute does not change the file format."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import MISSING, field, fields
from typing import Any

_FILE_KEY = "file_key"


def save_as(key: str, default: Any = MISSING) -> Any:
    """Declare a dataclass field that is stored under ``key``. ``default`` applies to files that lack the key."""
    return field(default=default, metadata={_FILE_KEY: key})


def convert_to_state(instance: Any) -> dict[str, Any]:
    """Return the values of a dataclass by file key. Every field must be declared with `save_as`."""
    return {item.metadata[_FILE_KEY]: getattr(instance, item.name) for item in fields(instance)}


def convert_from_state[Instance](cls: type[Instance], state: Mapping[str, Any]) -> Instance:
    """Invert `convert_to_state`. An unknown key raises ``KeyError``, and a missing one ``TypeError``."""
    names = {item.metadata[_FILE_KEY]: item.name for item in fields(cls)}  # type: ignore[arg-type]
    return cls(**{names[key]: value for key, value in state.items()})
