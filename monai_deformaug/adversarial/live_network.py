"""A private, current copy of a network that is being trained, in whichever thread or process asks for it.

The training process reads the live weights. Loader workers read a copy in shared memory, which is rewritten after
optimiser steps. The live network is never run or written to.
"""

from __future__ import annotations

import os
import threading
import time
import warnings
from collections import Counter
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from monai_deformaug.adversarial.optimiser_steps import listen, stop_listening
from monai_deformaug.adversarial.weights import (
    SharedWeights,
    copy_weights,
    fingerprint,
    layout_of,
    private_copy,
    sizes_of,
    unwrapped,
    weights_of,
)
from monai_deformaug.utils.shared_memory import SharedArray, is_starting_a_worker

# After a copy, publishing rests this many times as long, so it takes 2% of training time, or 0.1% with no workers.
_REST_WITH_WORKERS, _REST_WITHOUT_WORKERS = 50, 1000
_FREE_TO_COPY_BYTES = 2**20
STALL_LIMIT = 20
STALE_DRAWS = 256
# The counters that all processes share.
_VERSION, _PUBLICATIONS, _WORKER_DRAWS, _DRAWS_AT_PUBLICATION, _STALLS = range(5)


class LiveNetwork:
    """With ``frozen``, the weights stay as they were at construction or at the last `refresh`."""

    _shared: SharedWeights | None

    def __init__(self, network: nn.Module, frozen: bool = False) -> None:
        if not isinstance(network, nn.Module):
            raise TypeError(f"network is a {type(network).__name__}, but must be the torch.nn.Module that you train.")
        self.frozen, self._live = frozen, unwrapped(network)
        self._source: nn.Module | None = private_copy(self._live) if frozen else self._live
        self._version, self._draws, self._draws_at_step, self._has_workers = 0, 0, 0, True
        self._failure: Exception | None = None
        self._mark: list[float] | None = None
        self._take_ownership()
        self._start()

    def snapshot(self) -> tuple[nn.Module, int]:
        """This thread's copy, in eval mode, and how many changes its weights have seen."""
        self._raise_any_fault()
        self._draws += 1
        model, weights, version = self._current()
        if getattr(self._local, "pid", None) != os.getpid() or layout_of(self._local.weights) != layout_of(weights):
            self._local.network = private_copy(model, weights).eval()
            self._local.pid, self._local.weights = os.getpid(), weights_of(self._local.network)
        copy_weights(self._local.weights, weights)
        return self._local.network, version

    def refresh(self) -> None:
        """Hand the live weights to the workers now."""
        self._version += 1
        if self.frozen:
            self._source = private_copy(self._live)
        self._publish()

    def keep_from_workers(self) -> None:
        """Only this process will draw, so keep no shared copy."""
        self._has_workers, self._shared = False, None
        stop_listening(self)

    def after_step(self, optimiser: Optimizer) -> None:
        try:
            trained = [parameter for group in optimiser.param_groups for parameter in group["params"]]
            if self._is_changed_by(trained):
                self._version += 1
                self._edits = self._count_edits()
                self._counters.values[_STALLS] = 0
                if self._is_time_to_publish():
                    self._publish()
        except Exception as error:  # it is ours, so it waits for our next call
            self._failure = error

    def _start(self) -> None:
        self._local = threading.local()
        if not self.frozen:
            listen(self)

    def _take_ownership(self) -> None:
        """A forked worker gives no notice, so the shared copy has to exist from the start."""
        self._owner, self._counters = os.getpid(), SharedArray(5, "int64")
        self._shared = None
        self._publications, self._edits = 0, 0
        self._publish()
        self._copy_seconds = self._published_at = 0.0

    def _current(self) -> tuple[nn.Module, list[Tensor], int]:
        source, counters = self._source, self._counters.values
        if source is not None and self._owner == os.getpid():
            return source, weights_of(source), self._version
        counters[_WORKER_DRAWS] += 1
        is_stale = counters[_WORKER_DRAWS] - counters[_DRAWS_AT_PUBLICATION] > STALE_DRAWS
        # If nothing has been published since a fork, the weights that came with it are the newest.
        inherited = source if self._publications == counters[_PUBLICATIONS] else None
        is_readable = inherited is not None and all(weight.is_cpu for weight in weights_of(inherited))
        if inherited is not None and not is_readable:
            is_stale |= self._edits != self._count_edits()
        if is_stale and not self.frozen:
            warnings.warn(
                "This loader worker may be probing old weights, because no optimiser step has handed it the network's "
                "present ones. Call transform.refresh() after you load or edit weights yourself, or pass frozen=True.",
                stacklevel=2,
            )
        if inherited is not None and is_readable:
            return inherited, weights_of(inherited), self._version
        if self._shared is None:
            raise RuntimeError("network has lazy layers that have not run. Run it once before building the transform.")
        return self._shared.skeleton, self._shared.views(), int(counters[_VERSION])

    def _is_changed_by(self, trained: list[Tensor]) -> bool:
        own = [] if self._source is None else list(self._source.parameters())
        if not set(map(id, own)).isdisjoint(map(id, trained)):
            if self._owner != os.getpid():  # training has moved to a forked process
                self._take_ownership()
            return True
        # An optimiser of a twin may drive our weights, as a running average or from a full-precision copy.
        draws, before = self._draws + int(self._counters.values[_WORKER_DRAWS]), self._draws_at_step
        if draws == before or not self._is_twin(trained):
            return False
        self._draws_at_step, mark, self._mark = draws, self._mark, fingerprint(own) if own else []
        self._counters.values[_STALLS] += mark == self._mark
        return mark != self._mark and self._owner == os.getpid()

    def _is_twin(self, trained: list[Tensor]) -> bool:
        if self._shared is None:
            return False
        ours, theirs = Counter(shape for shape, _ in self._shared.sizes), Counter(tensor.shape for tensor in trained)
        return theirs <= ours and 2 * sum(map(Tensor.numel, trained)) > sum(s.numel() for s in ours.elements())

    def _raise_any_fault(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise RuntimeError(f"The network's weights could not be handed to loader workers: {failure}") from failure
        if self._counters.values[_STALLS] >= STALL_LIMIT:
            raise RuntimeError(
                "The network given to an adversarial transform does not change, while an optimiser trains another of "
                "the same shape on its samples. Give it the very module that you train (in a bundle '@network', not "
                "'%network_def'), in the process that trains it; or pass frozen=True for a fixed teacher."
            )

    def _is_time_to_publish(self) -> bool:
        assert self._source is not None
        is_small = self._shared is not None and self._shared.nbytes < _FREE_TO_COPY_BYTES
        if is_small and next(self._source.parameters()).is_cpu:
            return True
        rest = _REST_WITH_WORKERS if self._counters.values[_WORKER_DRAWS] else _REST_WITHOUT_WORKERS
        return time.monotonic() >= self._published_at + rest * self._copy_seconds

    def _publish(self) -> None:
        assert self._source is not None
        weights = weights_of(self._source)
        if not self._has_workers or any(map(is_lazy, weights)):
            return
        if self._shared is None or self._shared.sizes != sizes_of(weights):
            self._shared = SharedWeights(self._source)
            self._counters = SharedArray(5, "int64")  # workers of the old copy then see that it goes stale
        targets, counters = self._shared.views(), self._counters.values
        copy_weights(targets[:1], weights)  # waits for the step's queued work, which is no part of our cost
        start = time.monotonic()
        copy_weights(targets[1:], weights[1:])
        self._published_at = time.monotonic()
        self._copy_seconds, self._edits = self._published_at - start, self._count_edits()
        self._publications += 1
        counters[[_VERSION, _PUBLICATIONS, _STALLS]] = self._version, self._publications, 0
        counters[_DRAWS_AT_PUBLICATION] = counters[_WORKER_DRAWS]

    def _count_edits(self) -> int:
        """Torch counts in-place changes to each tensor, and reading that count does not touch a GPU."""
        assert self._source is not None
        return sum(parameter._version for parameter in self._source.parameters() if not parameter.is_inference())

    def __deepcopy__(self, memo: dict[int, Any]) -> LiveNetwork:
        return self

    def __getstate__(self) -> dict[str, Any]:
        if not is_starting_a_worker():
            live = private_copy(self._live)
            source = private_copy(self._source) if self.frozen and self._source is not None else live
            return self.__dict__ | {"_live": live, "_source": source, "_shared": None, "_local": None, "_owner": None}
        if self._owner == os.getpid():
            self._publish()
        return self.__dict__ | {"_local": None, "_live": None, "_source": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if state["_owner"] is None:
            self._take_ownership()
        self._start()
