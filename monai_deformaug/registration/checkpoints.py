"""Runs a long fit with a progress bar, saving it now and then so that it can resume."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from monai_deformaug.data.archive import load_state, save_state
from monai_deformaug.data.files import PathLike
from monai_deformaug.utils.process_group import ProcessGroup
from monai_deformaug.utils.progress import ProgressBar

_SECONDS_BETWEEN_SAVES = 20


class Run(Protocol):
    @property
    def steps_done(self) -> int: ...
    def step(self, total_steps: int) -> Tensor | float: ...
    def state(self) -> dict[str, Any]: ...
    def restore(self, state: dict[str, Any]) -> None: ...


class Checkpoint:
    """The file of one fit, if it has one. ``identity`` holds what must be the same for a fit to resume from it."""

    def __init__(self, path: PathLike | None, identity: dict[str, Any], group: ProcessGroup, progress: bool) -> None:
        self.path, self.identity, self.progress = path, identity, progress
        self._writes = path is not None and group.rank == 0
        self.saved: dict[str, Any] = group.lead(
            lambda: load_state(path, {"checkpoint": dict}) if path is not None and Path(path).exists() else {}
        )
        # Older files do not record the number of steps.
        changed = [name for name, value in self.saved.get("identity", {}).items() if identity.get(name) != value]
        if changed:
            raise self._mismatch(changed)

    def drive(self, name: str, run: Run, total_steps: int, description: str, figure: str = "loss") -> None:
        """Take ``run`` from its last saved step to ``total_steps``. Each step returns the ``figure`` to show."""
        if name in self.saved:
            run.restore(self.saved[name])
        if run.steps_done > total_steps:
            raise self._mismatch(["steps"])
        last_save = -float("inf")  # the first step saves, so that a bad path fails at once
        with ProgressBar(
            desc=description, total=total_steps, initial=run.steps_done, disable=not self.progress, mininterval=0.5
        ) as bar:
            while run.steps_done < total_steps:
                value = run.step(total_steps)
                if bar.update(run.steps_done - bar.n):
                    bar.set_postfix({figure: float(value)}, refresh=False)
                due = run.steps_done == total_steps or time.monotonic() - last_save > _SECONDS_BETWEEN_SAVES
                if due and self._writes and self.path is not None:
                    self.saved |= {"identity": self.identity, name: run.state()}
                    save_state(self.path, "checkpoint", self.saved)
                    last_save = time.monotonic()

    def _mismatch(self, settings: list[str]) -> ValueError:
        return ValueError(
            f"The checkpoint '{self.path}' comes from a fit that differs in: {', '.join(settings)}. "
            "Restore those, or delete or rename that file."
        )
