"""How the kernels' tasks reach threads."""

import ctypes
import os
import signal
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from halfstep.kernels.geometry import Geometry
from halfstep.kernels.native import abi, algorithms, library
from halfstep.kernels.native.abi import Algorithm, Operation
from tests.kernels.native.packed import Layer, random_image

pytestmark = pytest.mark.skipif(not library.supported_isas(), reason=library.status().reason)

SAME_3X3 = {"kernel": (3, 3), "padding": (1, 1)}


def program(layer, x):
    """Runs the layer twice in one native call."""
    call, y = layer.bound(x)
    return library.Steps([(Operation.CONVOLVE, call)] * 2), y


@pytest.fixture
def layer():
    return Layer(Geometry(48, 72, **SAME_3X3), Algorithm.WINOGRAD_4, "swish")


def test_any_threads_give_the_same_bits(layer):
    x = random_image((2, 40, 40, 48))
    expected = layer(x)
    for threads in (1, 2, 3, 16):
        with library.using_threads(threads):
            assert np.array_equal(layer(x), expected)


def test_callers_run_side_by_side_on_shared_weights(layer):
    inputs = [random_image((1, 24, 24, 48), seed=seed) for seed in range(4)]
    expected, kept, programs = [layer(x) for x in inputs], [], []
    for x in inputs:
        programs.append(program(layer, x))
        kept.append(layer.packed)

    def repeat(steps, y, right):
        with library.using_threads(2):
            for _ in range(20):
                y[:] = 0
                steps()
                assert np.array_equal(y, right)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(repeat, *zip(*programs, strict=True), expected))


def test_a_forked_child_gets_threads_of_its_own(layer):
    x = random_image((1, 40, 40, 48))
    with library.using_threads(2):
        expected = layer(x)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if not child:
            try:
                signal.alarm(30)
                right = np.array_equal(layer(x), expected)
                os._exit(0 if right and len(os.listdir("/proc/self/task")) == 2 else 1)
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_an_overflow_on_any_thread_reaches_the_caller():
    layer = Layer(Geometry(64, 64), Algorithm.DIRECT)
    layer.weight[:] = 1
    with library.using_threads(4):
        for line in range(0, 64, 7):
            x = np.zeros((1, 64, 64, 64), np.float16)
            library.handle().hs_overflowed(4)
            layer(x)
            assert not library.handle().hs_overflowed(4)
            x[0, line, 0] = 2000
            y = layer(x)
            assert library.handle().hs_overflowed(4)
            assert np.isinf(y).any()


def test_a_log_gets_no_tasks_from_later_calls(layer):
    x, log = random_image((1, 40, 40, 48)), abi.Log()
    with library.using_threads(2):
        library._context().log = ctypes.pointer(log)
        try:
            layer(x)
        finally:
            library._context().log = None
        logged = log.count
        layer(x)
    assert log.count == logged > 0


@pytest.mark.parametrize(
    ("g", "size"),
    [
        (Geometry(3, 32, stride=(2, 2), **SAME_3X3), (224, 224)),
        (Geometry(64, 64, **SAME_3X3), (56, 56)),
        (Geometry(64, 64, **SAME_3X3), (20, 20)),
        (Geometry(256, 256, **SAME_3X3), (14, 14)),
        (Geometry(512, 512, **SAME_3X3), (7, 7)),
        (Geometry(128, 256, stride=(2, 2), **SAME_3X3), (40, 40)),
        (Geometry(1024, 256), (14, 14)),
        (Geometry(2048, 512), (7, 7)),
        (Geometry(1152, 192), (7, 7)),
        (Geometry(384, 384), (197, 1)),
        (Geometry(1280, 1000), (1, 1)),
        (Geometry(96, 96, (7, 7), padding=(3, 3), groups=96), (56, 56)),
        (Geometry(384, 384, (7, 7), padding=(3, 3), groups=384), (14, 14)),
        (Geometry(120, 120, groups=5, **SAME_3X3), (28, 28)),
        (Geometry(128, 128, groups=32, **SAME_3X3), (56, 56)),
        (Geometry(32, 32, groups=32, **SAME_3X3), (112, 112)),
    ],
)
def test_a_heavy_layer_has_work_for_sixteen_threads(g, size):
    algorithm = algorithms.contenders(g, (1, g.channels, *size))[0]
    layer, x = Layer(g, algorithm), random_image((1, *size, g.channels))
    call, _result = layer.bound(x)
    with library.using_threads(16), library.logging_tasks() as tasks:
        library.run(Operation.CONVOLVE, call)
    assert Counter(task.task for task in tasks) == Counter(range(len(tasks)))
    # The tasks of a layer are near one size, so this is the share of the time that threads work.
    assert len(tasks) / (16 * -(-len(tasks) // 16)) >= 0.75
