"""Tells listeners of every optimiser's step, for as long as there are any."""

from __future__ import annotations

import weakref
from typing import Any, Protocol

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook


class Listener(Protocol):
    def after_step(self, optimiser: Optimizer) -> None:
        """Runs inside the user's ``optimiser.step()``, so it must never raise."""


class _Hook:
    def __init__(self) -> None:
        self.listeners: dict[int, weakref.ref[Listener]] = {}
        self._handle: Any = None
        self._running = False

    def add(self, listener: Listener) -> None:
        key = id(listener)
        self.listeners[key] = weakref.ref(listener, lambda _: self.remove(key))
        self._handle = self._handle or register_optimizer_step_post_hook(self._run)

    def remove(self, key: int) -> None:
        self.listeners.pop(key, None)
        # Torch fails if its hooks change while it runs them, and garbage can be collected at any moment.
        if self._handle and not self.listeners and not self._running:
            self._handle = self._handle.remove()

    def _run(self, optimiser: Optimizer, *_: Any) -> None:
        self._running = True
        try:
            for reference in list(self.listeners.values()):
                if (listener := reference()) is not None:
                    listener.after_step(optimiser)
            listener = None
        finally:
            self._running = False


_hook = _Hook()


def listen(listener: Listener) -> None:
    _hook.add(listener)


def stop_listening(listener: Listener) -> None:
    _hook.remove(id(listener))
