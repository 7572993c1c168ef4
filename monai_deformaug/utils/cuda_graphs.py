"""Replays launch-bound functions of fixed-shape tensors as CUDA graphs."""

from __future__ import annotations

import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# A capture costs about as much as three eager calls, so rare signatures stay eager.
_CALLS_BEFORE_CAPTURE = 3
_MAX_SIGNATURE_COUNT, _MAX_GRAPHS_PER_CACHE = 256, 6
# Limits on all graphs of a process on one device. torch has 32 streams to hand out, and each graph needs its own.
_MAX_GRAPHS_PER_DEVICE, _MAX_MEMORY_FRACTION = 16, 0.125
# Threads that never use a GPU, by the package of their class or by name.
_HOST_ONLY_THREADS = {"tqdm", "ipykernel", "IPython", "tensorboard", "IOPub", "QueueFeederThread"}

_live_graphs: weakref.WeakSet[_Graph] = weakref.WeakSet()
_streams: list[torch.cuda.Stream] = []


class CudaGraphCache:
    """The graphs of one owner, which are freed with it. It is thread-safe, and a copy or a pickle is empty."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, _Graph] = {}
        self._call_counts: dict[Hashable, int] = {}

    def run[Outputs: Tensor | Sequence[Tensor]](
        self, key: Hashable, function: Callable[..., Outputs], *inputs: Tensor
    ) -> Outputs:
        """Return ``function(*inputs)``, from a graph once it has been called repeatedly with these shapes on CUDA.

        The call is eager on other devices, in deterministic mode, inside another capture and beyond the memory limit.
        It always runs without autograd, unless ``function`` enables it, and without CUDA autocast.

        Args:
            key: identifies ``function`` and everything that it reads besides ``inputs``. Other tensors that it reads
                are kept alive, and a replay sees in-place changes to them.
            function: returns a tensor or a tuple of tensors. It must not synchronise, copy from the host, draw random
                numbers or modify ``inputs``.
            inputs: tensors on one device.
        """
        with torch.no_grad():
            if not inputs[0].is_cuda:
                return function(*inputs)
            with torch.cuda.device(inputs[0].device), torch.autocast("cuda", enabled=False):
                if torch.are_deterministic_algorithms_enabled() or torch.cuda.is_current_stream_capturing():
                    return function(*inputs)
                # cuDNN caches its plans by thread, so the eager backward pass must run in the thread that captures.
                with torch.autograd.set_multithreading_enabled(False):
                    return cast(Outputs, self._run_on_cuda(key, function, inputs))

    def clear(self) -> None:
        self._graphs, self._call_counts = {}, {}

    def __len__(self) -> int:
        return len(self._graphs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def _run_on_cuda(self, key: Hashable, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        backends: Any = torch.backends
        settings = backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision, backends.cudnn.deterministic
        signature = key, settings, *((tensor.shape, tensor.dtype, tensor.device) for tensor in inputs)
        if (graph := self._graphs.get(signature)) is not None:
            return graph.replay(inputs)
        outputs = function(*inputs)  # This also initialises libraries and cached constants, which a capture cannot.
        if len(self._call_counts) > _MAX_SIGNATURE_COUNT:
            self._call_counts = {}
        call_count = self._call_counts[signature] = self._call_counts.get(signature, 0) + 1
        if call_count == _CALLS_BEFORE_CAPTURE and len(self) < _MAX_GRAPHS_PER_CACHE:
            if not is_only_gpu_thread():
                self._call_counts[signature] = 0
            elif (graph := _capture_graph(function, inputs)) is not None:
                self._graphs[signature] = graph
        return outputs


def is_only_gpu_thread() -> bool:
    """Whether no other thread can use a GPU. During a capture, its random numbers or synchronisation would raise."""
    return all(
        thread is threading.current_thread()
        or not _HOST_ONLY_THREADS.isdisjoint([type(thread).__module__.partition(".")[0], thread.name])
        for thread in threading.enumerate()
    )


class ExternalStorageRecorder(TorchFunctionMode):
    """Collects the ``storages`` that torch functions read but did not create, such as constants in an LRU cache."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: list[torch.UntypedStorage] = []
        self._seen_addresses: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for storage in _iterate_storages([args, list((kwargs or {}).values())]):
            if storage.data_ptr() not in self._seen_addresses:
                self._seen_addresses.add(storage.data_ptr())
                self.storages.append(storage)
        result = func(*args, **(kwargs or {}))
        self._seen_addresses.update(storage.data_ptr() for storage in _iterate_storages(result))
        return result


class _Graph:
    def __init__(self, function: Callable[..., Any], inputs: Sequence[Tensor], stream: torch.cuda.Stream) -> None:
        self.stream, self._graph, self._lock = stream, torch.cuda.CUDAGraph(), threading.Lock()
        self._inputs, self._last_replay = [tensor.detach().clone() for tensor in inputs], torch.cuda.Event()
        with _pause_garbage_collection(), torch.cuda.stream(torch.cuda.current_stream()):
            # "thread_local" lets NCCL's watchdog thread go on polling its events.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                reserved_bytes = torch.cuda.memory_reserved()
                with ExternalStorageRecorder() as recorder:
                    self._outputs = function(*self._inputs)
            self.nbytes = torch.cuda.memory_reserved() - reserved_bytes + sum(tensor.nbytes for tensor in self._inputs)
        self._external_storages = recorder.storages

    def replay(self, inputs: Sequence[Tensor]) -> Any:
        with self._lock:
            self._last_replay.wait()  # It may have been on another stream. The host does not wait.
            for static_input, value in zip(self._inputs, inputs):
                static_input.copy_(value)
            self._graph.replay()
            is_tensor = isinstance(self._outputs, Tensor)
            outputs = self._outputs.clone() if is_tensor else tuple(output.clone() for output in self._outputs)
            self._last_replay.record()
        return outputs


def _capture_graph(function: Callable[..., Any], inputs: Sequence[Tensor]) -> _Graph | None:
    """Return None if the capture fails or would exceed a limit of the device."""
    device = inputs[0].device
    others = [graph for graph in _live_graphs if graph.stream.device == device]
    if len(others) >= _MAX_GRAPHS_PER_DEVICE:
        return None
    # Graphs that are captured on one stream would share its cuBLAS workspace, and race for it.
    used_streams = {graph.stream for graph in others}
    stream = next((stream for stream in _streams if stream.device == device and stream not in used_streams), None)
    if stream is None:
        _streams.append(stream := torch.cuda.Stream(device))
    try:
        with torch.inference_mode(False), torch.no_grad():
            graph = _Graph(function, inputs, stream)
    except RuntimeError as error:
        warnings.warn(f"A CUDA graph could not be captured, so its step runs more slowly. {error}", stacklevel=2)
        return None
    max_bytes = _MAX_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory
    if graph.nbytes + sum(other.nbytes for other in others) > max_bytes:
        return None
    _live_graphs.add(graph)
    return graph


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """A collection could destroy another graph, which is not permitted during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _iterate_storages(value: Any) -> Iterator[torch.UntypedStorage]:
    if isinstance(value, Tensor):
        yield value.untyped_storage()
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_storages(item)
