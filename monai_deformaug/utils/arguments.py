"""Checks of users' arguments, whose errors name the argument."""

from __future__ import annotations

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


def checked_integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} is {value!r}, but must be a whole number of at least {minimum}.")
    return int(value)


def checked_number(name: str, value: Any, low: float = 0, high: float = math.inf) -> float:
    if not isinstance(value, Real) or not math.isfinite(value) or not low <= float(value) <= high:
        bounds = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
        raise ValueError(f"{name} is {value!r}, but must be a finite number {bounds}.")
    return float(value)


def checked_range(name: str, value: Any, low: float = 0, high: float = math.inf) -> tuple[float, float]:
    """A number or a pair of them, as the ends of a range."""
    ends = [checked_number(name, end, low, high) for end in (value if isinstance(value, list | tuple) else [value] * 2)]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(f"{name} is {value!r}, but must be one number or a pair (lowest, highest).")
    return ends[0], ends[1]


def checked_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. Use one of {', '.join(map(repr, choices))}.")
    return value
