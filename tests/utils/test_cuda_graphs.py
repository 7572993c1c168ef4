import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from monai_deformaug.utils import cuda_graphs
from monai_deformaug.utils.cuda_graphs import CudaGraphCache, ExternalStorageRecorder, is_only_gpu_thread

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture
def graphs(monkeypatch):
    """Ignores idle threads that other tests have left behind."""
    existing, enumerate_threads = set(threading.enumerate()), threading.enumerate
    monkeypatch.setattr(threading, "enumerate", lambda: [t for t in enumerate_threads() if t not in existing])
    return CudaGraphCache()


def run_repeatedly(graphs, function, values):
    return [graphs.run("key", function, values + offset) for offset in range(6)]


def test_each_call_returns_its_own_result(graphs, device):
    values = torch.arange(4.0, device=device)
    results = run_repeatedly(graphs, lambda x: (x.square(), x.sum()), values)
    torch.testing.assert_close(results, [((values + n).square(), (values + n).sum()) for n in range(6)])
    assert len(graphs) == (device.type == "cuda")
    assert len(pickle.loads(pickle.dumps(graphs))) == len(copy.deepcopy(graphs)) == 0


def test_the_recorder_finds_constants_but_no_temporaries():
    first, second, third = torch.ones(3), torch.ones(6), torch.ones(())
    with ExternalStorageRecorder() as recorder:
        torch.add(torch.stack([first * 2, second[:3]]).exp(), other=third)
    assert [storage.data_ptr() for storage in recorder.storages] == [x.data_ptr() for x in (first, second, third)]


def test_nothing_is_captured_while_another_thread_runs(graphs, device):
    assert is_only_gpu_thread()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(int).result()
        assert not is_only_gpu_thread()
        run_repeatedly(graphs, torch.exp, torch.ones(2, device=device))
    assert len(graphs) == 0


@requires_cuda
def test_a_graph_keeps_its_constants_alive_and_ignores_the_callers_modes(graphs):
    constants, values = [torch.full((64, 64), 1 + 2**-12, device="cuda")], torch.eye(64, device="cuda")
    with torch.inference_mode(), torch.autocast("cuda"):
        run_repeatedly(graphs, lambda x: x @ constants[0], values)
    constants.clear()
    constants.extend(torch.zeros(64, 64, device="cuda") for _ in range(100))
    result = graphs.run("key", lambda x: x @ constants[0], values)
    assert (result == 1 + 2**-12).all() and not result.is_inference()


@requires_cuda
def test_threads_on_other_streams_replay_one_graph(graphs):
    def compute_product(values):
        return values @ values

    def check_results(scale):
        with torch.cuda.stream(torch.cuda.Stream()):
            values = torch.full((512, 512), float(scale), device="cuda")
            results = [graphs.run("key", compute_product, values) for _ in range(50)]
            return bool((torch.stack(results) == 512 * scale**2).all())

    run_repeatedly(graphs, compute_product, torch.ones(512, 512, device="cuda"))
    with ThreadPoolExecutor(4) as executor:
        assert len(graphs) == 1 and all(executor.map(check_results, range(4)))


@requires_cuda
def test_a_graph_outlives_another(graphs):
    others, values = CudaGraphCache(), torch.ones(256, 256, device="cuda")
    for cache in (others, graphs):
        run_repeatedly(cache, lambda x: x @ x, values)
    others.clear()
    torch.cuda.empty_cache()
    assert len(graphs) == 1 and (graphs.run("key", lambda x: x @ x, values) == 256).all()


@requires_cuda
def test_calls_beyond_the_memory_limit_stay_eager(graphs, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_MAX_MEMORY_FRACTION", 0)
    assert run_repeatedly(graphs, torch.neg, torch.ones(1, device="cuda"))[-1] == -6 and len(graphs) == 0
