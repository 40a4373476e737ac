"""What recording leaves behind, and what it must leave alone."""

import gc

import pytest
import torch

from halfstep.backends.cuda.capture import GraphRecorder
from halfstep.detection.ssd_boxes import priors_on
from halfstep.ir.ssd import PriorBox
from halfstep.network import ssd

pytestmark = pytest.mark.cuda


@pytest.fixture
def recorder():
    return GraphRecorder(torch.device("cuda"))


def fail(recorder):
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        recorder.record(lambda: torch.ones(1 << 22, device="cuda").sum().item())
    gc.collect()


def overwrite_free_memory():
    gc.collect()
    return [torch.full((1 << size,), torch.nan, device="cuda") for size in range(4, 24)]


def test_after_a_failed_capture_random_numbers_and_other_captures_work(recorder):
    fail(recorder)
    x = torch.rand(4, device="cuda")
    replay, y = recorder.record(lambda: x * 2)
    replay()
    assert torch.equal(y, x * 2)


@pytest.mark.real_gpu("it reads the allocator's statistics")
def test_a_failed_capture_gives_its_memory_back(recorder):
    gc.collect(), torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    fail(recorder)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < 4 << 22


@pytest.mark.pretend_gpu
def test_a_failed_capture_leaves_no_pool(recorder):
    from tests.cuda.pretend.graphs import pools

    gc.collect()
    before = set(pools)
    fail(recorder)
    assert set(pools) == before


def test_the_programs_own_graph_keeps_its_cublas_workspace(recorder):
    x, stream, own = (
        torch.ones(64, 4096, device="cuda"),
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        x @ x.T  # The usual warm-up, which makes the workspace outside the graph's pool.
        own.capture_begin()
        y = x @ x.T
        own.capture_end()
    recorder.warm_up(lambda: x @ x.T), recorder.record(lambda: x @ x.T)
    _held = overwrite_free_memory()
    own.replay()
    assert (y == 4096).all()


def test_recorded_priors_outlive_their_cache(recorder):
    layer, x = PriorBox(sizes=((8, 8),)), torch.zeros(1, 1, 3, 3, device="cuda")
    expected = recorder.warm_up(lambda: ssd.priors(layer, x, x))
    replay, found = recorder.record(lambda: ssd.priors(layer, x, x))
    priors_on.cache_clear()
    _held = overwrite_free_memory()
    replay()
    assert torch.equal(found, expected)
