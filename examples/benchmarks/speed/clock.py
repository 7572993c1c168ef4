"""Time and peak memory."""

import ctypes
import re
import statistics
import time
from pathlib import Path

import torch


def milliseconds(work):
    synchronise = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronise()
    start = time.perf_counter()
    work()
    synchronise()
    return 1000 * (time.perf_counter() - start)


def means(works, seconds=1.0, turns=3):
    """Warm times. A median would hide the calls that draw ahead. Taking turns spreads any drift of the machine."""
    times = {name: [] for name in works}
    for turn in range(1, turns + 1):
        for name, work in works.items():
            while len(times[name]) < turn or sum(times[name]) < 1000 * seconds * turn / turns:
                times[name].append(milliseconds(work))
    return {name: statistics.mean(values) for name, values in times.items()}


def with_peak(work, device):
    """The time, and the most megabytes in use beyond those at the start. On a CPU it needs Linux with glibc."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return milliseconds(work), (torch.cuda.max_memory_allocated() - before) / 1e6
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # memory kept from earlier work would hide what this needs
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident_peak()
    return milliseconds(work), _resident_peak() - before


def _resident_peak():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3
