"""A GPU for which the installed PyTorch has no kernels."""

import pytest
import torch

from halfstep import HalfstepError, HalfstepWarning
from halfstep.bench import doctor
from halfstep.devices import select_device
from halfstep.precision.gpu import _gpu, gpu_of, why_unusable

CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"


@pytest.fixture
def machine(monkeypatch):
    def with_gpus(*capabilities, built=CUDA_13):
        for name, function in {
            "is_available": lambda: True,
            "device_count": lambda: len(capabilities),
            "get_arch_list": built.split,
            "get_device_capability": capabilities.__getitem__,
            "get_device_name": "Model {}".format,
            "set_device": lambda index: None,
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)

    _gpu.cache_clear()
    return with_gpus


@pytest.mark.parametrize(
    ("capability", "built", "usable"),
    [
        ((9, 0), CUDA_13, True),
        ((8, 9), CUDA_13, True),
        ((12, 1), CUDA_13, True),
        ((7, 0), CUDA_13, False),
        ((12, 0), "sm_80 sm_90", False),
        ((12, 0), "sm_80 sm_90 compute_90", True),
        ((10, 3), "sm_100a compute_100a", False),
        ((9, 4), "gfx90a gfx942", True),
    ],
)
def test_which_code_runs_on_which_gpu(machine, capability, built, usable):
    machine(capability, built=built)
    assert (why_unusable(0) is None) == usable


def test_the_default_is_the_first_gpu_that_works_or_else_the_cpu(machine):
    for capabilities, chosen in [([(6, 1), (8, 6)], "cuda:1"), ([(7, 0)], "cpu")]:
        machine(*capabilities)
        with pytest.warns(HalfstepWarning, match="GPU 0 is not used.*no kernels for Model 0"):
            assert str(select_device(None)) == chosen
        assert str(doctor.devices()[-1]) == chosen
    assert "only for sm_75" in doctor.why_no_gpu()


def test_asking_for_it_is_an_error(machine):
    machine((7, 0))
    with pytest.raises(HalfstepError, match=r"--device cuda: .* no kernels .*--device cpu"):
        select_device("cuda")
    with pytest.raises(HalfstepError, match="no kernels"):
        gpu_of(torch.device("cuda", 0))
