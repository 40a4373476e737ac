import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from halfstep.kernels.triton import ACTIVATIONS
from tests.kernels.triton import kernel_cases
from tests.kernels.triton.kernel_cases import CASES, NCHW, draw

triton = pytest.importorskip("triton")


@pytest.fixture(scope="module")
def interpreted():
    done = subprocess.run(
        [sys.executable, kernel_cases.__file__],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("case", CASES)
def test_interpreted_kernels_round_once(interpreted, case):
    assert interpreted[case] < 0.51


@pytest.mark.cuda
@pytest.mark.real_gpu("the interpreter's results are tested above")
@pytest.mark.parametrize("case", CASES)
def test_kernels_on_the_gpu_round_once(case):
    assert kernel_cases.run(case, "cuda", torch.float16) < 0.51


@pytest.mark.cuda
@pytest.mark.real_gpu("the interpreter truncates to BF16")
@pytest.mark.parametrize("case", ["residual", "norm leaky"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_kernels_on_the_gpu_take_other_types(case, dtype):
    assert kernel_cases.run(case, "cuda", dtype) < 0.51


@pytest.fixture
def compiled(monkeypatch):
    """Launches compile their kernel for an H100, from their real arguments, and do not run it."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    hopper = SimpleNamespace(
        get_current_device=lambda: "sm_90",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    kernels, launch = [], JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernels.append(launch(self, *args, warmup=True, **options))

    monkeypatch.setattr(driver, "_active", hopper)
    monkeypatch.setattr(JITFunction, "run", compile_only)
    return kernels


def moves_16_bytes(kernel, verb):
    return re.search(rf"{verb}\.global\S*\.(v4\.b32|v2\.b64)", kernel.asm["ptx"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_one_vectorised_epilogue_serves_every_layer_on_sm_90(compiled, dtype):
    from halfstep.kernels.triton.epilogue import epilogue

    for shape in [(1, 32, 16, 16), (3, 24, 5, 7), (1, 8, 1, 1)]:
        x = draw(shape, dtype, "cpu")
        epilogue(x, torch.zeros(shape[1]), ("leaky", 0.1), x.clone(), ("linear", 0))
    (kernel,) = set(compiled)
    assert ".target sm_90" in kernel.asm["ptx"]
    assert kernel.asm["cubin"]
    assert moves_16_bytes(kernel, "st")
    assert not re.search(r"ld\.global\S*\.b16", kernel.asm["ptx"])


@pytest.mark.parametrize("function", ACTIVATIONS)
def test_every_activation_compiles_for_sm_90(compiled, function):
    from halfstep.kernels.triton.batch_norm import backward_kernel
    from halfstep.kernels.triton.epilogue import epilogue

    x, vector = draw((1, 16, 4, 4), torch.float16, "cpu", NCHW), torch.zeros(16)
    epilogue(x, vector, (function, 0.1), None, ("linear", 0))
    backward_kernel[(1, 1)](x, x, x, *[vector] * 5, 0.1, 16, 16, function, 64, 16)
    assert [bool(kernel.asm["cubin"]) for kernel in compiled] == [True, True]


def test_batch_norm_compiles_to_vector_accesses_on_sm_90(compiled):
    from halfstep.kernels.triton.batch_norm import norm_and_activation

    x = draw((2, 64, 5, 5), torch.float16, "cpu").requires_grad_()
    norm_and_activation(x, nn.BatchNorm2d(64), "leaky", 0.1).backward(torch.ones_like(x))
    moments, _, forward, sums, backward = compiled
    for kernel in (moments, forward, sums, backward):
        assert moves_16_bytes(kernel, "ld"), kernel.name
    assert moves_16_bytes(forward, "st")
    assert moves_16_bytes(backward, "st")
