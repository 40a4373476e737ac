"""PyTorch's process-wide flags, which a CPU build has too."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from torch.backends import cuda, cudnn, mkldnn

from halfstep.backends.cuda.capture import fastest_convolutions
from halfstep.precision.tf32 import tf32

NEWER = [cuda.matmul, cudnn.conv, torch.backends._FP32Precision("cuda", "rnn")]
OLDER = [
    lambda: cuda.matmul.allow_tf32,
    lambda: cudnn.allow_tf32,
    torch.get_float32_matmul_precision,
]
PROGRAMS = {
    "untouched": lambda: None,
    "older off": partial(setattr, cudnn, "allow_tf32", False),
    "older on": partial(setattr, cuda.matmul, "allow_tf32", True),
    "high": partial(torch.set_float32_matmul_precision, "high"),
    "medium": partial(torch.set_float32_matmul_precision, "medium"),
    "newer off": partial(setattr, cudnn.conv, "fp32_precision", "ieee"),
    "newer on": partial(setattr, torch.backends, "fp32_precision", "tf32"),
}


@pytest.fixture(autouse=True)
def defaults_afterwards():
    yield
    torch.backends.fp32_precision = cudnn.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    cuda.matmul.fp32_precision = mkldnn.matmul.fp32_precision = "none"
    cudnn.allow_tf32, cudnn.benchmark = True, False


def flags():
    def read(older):
        try:
            return older()
        except RuntimeError:
            return "raises"

    newer = [each.fp32_precision for each in (*NEWER, mkldnn.matmul)]
    return *newer, *map(read, OLDER), cudnn.benchmark


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_both_sets_of_flags_agree_inside_and_are_the_programs_again_after(program, allowed):
    PROGRAMS[program]()
    before = flags()
    with tf32(allowed):
        assert {each.fp32_precision for each in NEWER} == {"tf32" if allowed else "ieee"}
        assert [older() for older in OLDER] == [allowed, allowed, "high" if allowed else "highest"]
        with cudnn.flags(enabled=False):
            pass
    assert flags() == before


def test_a_flag_that_followed_the_general_one_still_does():
    torch.backends.fp32_precision = "tf32"
    with tf32(False):
        pass
    torch.backends.fp32_precision = "ieee"
    assert cuda.matmul.fp32_precision == "ieee"


@pytest.mark.parametrize("block", [partial(tf32, False), partial(tf32, True), fastest_convolutions])
def test_two_threads_whose_blocks_overlap_leave_the_flags_as_they_were(block):
    before = flags()
    with ThreadPoolExecutor(1) as other, ExitStack() as theirs:
        with block():
            inside = flags()
            other.submit(lambda: theirs.enter_context(block())).result()
        assert flags() == inside != before
    assert flags() == before


def test_another_threads_tf32_does_not_reach_a_strict_thread():
    with tf32(False), ThreadPoolExecutor(1) as other, ExitStack() as theirs:
        other.submit(lambda: theirs.enter_context(tf32(True))).result()
        assert not cudnn.allow_tf32


def test_a_layer_gets_its_tf32_inside_a_strict_pass_also_in_autograds_thread():
    x, seen = torch.ones((), requires_grad=True), []

    def layer(_=None):
        with tf32(True):
            seen.append(cudnn.allow_tf32)

    x.register_hook(layer)
    with tf32(False), ThreadPoolExecutor(1) as autograd:
        layer()
        autograd.submit((x * 2).backward).result()
        assert (seen, cudnn.allow_tf32) == ([True, True], False)
