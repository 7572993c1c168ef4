"""The method that the adversarial transforms add."""

from __future__ import annotations

from typing import Any


class Adversarial:
    sampler: Any

    def refresh(self) -> None:
        """Take the network's present weights at once, also with ``frozen=True``.

        Loader workers need this after any change that no optimiser made, such as loading a checkpoint.
        """
        if hasattr(self.sampler, "adversary"):  # A schedule reads the live network itself.
            self.sampler.adversary.network.refresh()
