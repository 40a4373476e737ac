"""What the library's C interface refuses."""

import pytest
import torch

from halfstep.kernels.cpu import memory
from halfstep.kernels.geometry import Geometry
from halfstep.kernels.native import abi, library


def elementwise_call(x, y, activation):
    source, target = (
        abi.Tensor(t.data_ptr(), 0, (1, 1, 1, 1, 1, t.numel()), (1,) * 6) for t in (x, y)
    )
    return abi.Operation.ELEMENTWISE, abi.Elementwise(target, source, activation=activation)


def conv_call(x, y, activation):
    call = abi.Conv(memory.image(x), memory.image(y), abi.window(Geometry(4, 4)), groups=1)
    call.weights, call.activation = x.data_ptr(), activation
    return abi.Operation.CONVOLVE, call


def norm_call(x, y, activation):
    vectors = dict.fromkeys(("weight", "bias", "mean", "variance"), x.data_ptr())
    call = abi.Norm(memory.image(x), memory.image(y), **vectors, activation=activation)
    return abi.Operation.NORM, call


@pytest.mark.parametrize("call", [elementwise_call, conv_call, norm_call])
@pytest.mark.parametrize("code", [-1, len(abi.FUNCTIONS)])
def test_an_unknown_activation_is_refused_and_nothing_is_written(isa, call, code):
    x, y = memory.dense(torch.ones(1, 4, 3, 3)), memory.dense(torch.zeros(1, 4, 3, 3))
    with pytest.raises(RuntimeError, match="bad activation"):
        library.run(*call(x, y, abi.Activation(code)))
    assert not y.any()
    library.run(*call(x, y, abi.Activation(abi.FUNCTIONS.index("mish"))))
    assert y.all()
