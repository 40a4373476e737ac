"""The operations that a module's own code calls, made safe for 16-bit tensors.

Products run as the layer's settings say. Operations that need range run in FP32. The rest follow
their inputs, and where PyTorch would refuse two formats at once they get one.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from halfstep.precision import fusion
from halfstep.precision.products import Numerics, Window, convolve, linear
from halfstep.precision.storage import FLOATS, WIDE, Storage, each_tensor


def _functions(names: str) -> set[Any]:
    homes = (torch, Tensor, F, torch.linalg, torch.special, torch.fft)
    return {getattr(home, name) for home in homes for name in names.split() if hasattr(home, name)}


_CONVOLUTIONS = _functions("conv1d conv2d conv3d")
_PRODUCTS = _CONVOLUTIONS | _functions(
    """conv_transpose1d conv_transpose2d conv_transpose3d linear bilinear matmul __matmul__
    __rmatmul__ mm bmm mv addmm addbmm baddbmm addmv einsum tensordot multi_dot
    scaled_dot_product_attention multi_head_attention_forward"""
)
_IN_FP32 = _functions(
    """exp exp2 expm1 sinh cosh tan pow __pow__ __rpow__ square reciprocal __rtruediv__ rsqrt
    log log2 log10 log1p logit erfinv acos asin softmax log_softmax softmin gumbel_softmax
    logsumexp logcumsumexp sum nansum prod cumsum cumprod dot var std var_mean std_mean cov corrcoef
    norm vector_norm matrix_norm renorm normalize dist cdist pdist pairwise_distance
    cosine_similarity local_response_norm lp_pool1d lp_pool2d lp_pool3d avg_pool3d
    grid_sample affine_grid quantile histc polar complex view_as_complex stft
    fft ifft rfft irfft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn
    inv inverse pinv det slogdet logdet solve cholesky qr svd svdvals eig eigh eigvalsh lstsq
    cross_entropy binary_cross_entropy binary_cross_entropy_with_logits kl_div"""
) | _functions(" ".join(name for name in dir(F) if name.endswith("_loss")))
_FILLS = _functions("masked_fill masked_fill_")
# These take two formats as they are: they promote, or read only the other tensor's shape or type.
_ANY_FORMATS = _functions(
    """add sub mul div __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ cat stack
    add_ sub_ mul_ div_ __iadd__ __isub__ __imul__ __itruediv__ copy_ set_ to type_as view_as
    reshape_as expand_as resize_as_ new_tensor is_set_to batch_norm backward"""
) | {torch.autograd.grad, torch.autograd.backward}


class Functional(TorchFunctionMode):
    """Active while one layer's own code runs."""

    def __init__(self, numerics: Numerics | None) -> None:
        """None: products run in FP32, and nothing else is narrowed or widened without need."""
        super().__init__()
        self.numerics = numerics

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _PRODUCTS and "out" not in kwargs:
            # The code around this layer has a mode too, and must not treat the operation again.
            with torch._C.DisableTorchFunction():
                return _product(func, args, kwargs, self.numerics)
        if not torch.compiler.is_compiling() and func in fusion.FUNCTIONS:
            with torch._C.DisableTorchFunction():
                if (fused := fusion.FUNCTIONS[func](*args, **kwargs)) is not None:
                    return fused
        if func in _IN_FP32 and "out" not in kwargs:
            return _call(func, WIDE, args, kwargs)
        if func is Tensor.view and _needs_copy_to_view(*args):
            return args[0].reshape(*args[1:], *kwargs.values())
        if func in _FILLS and len(args) == 3 and args[0].dtype == torch.float16:
            return func(*args[:2], _saturated(args[2]))
        if len(args) + len(kwargs) < 2 or func in _ANY_FORMATS:
            return func(*args, **kwargs)
        formats = [each.dtype for each in _tensors((*args, *kwargs.values()))]
        if len({dtype for dtype in formats if dtype in FLOATS}) < 2:
            return func(*args, **kwargs)
        return _in_one_format(func, args, kwargs)


def _call(func: Any, convert: Callable[[Tensor], Tensor], args: Any, kwargs: Any) -> Any:
    return func(
        *each_tensor(convert, args), **{k: each_tensor(convert, v) for k, v in kwargs.items()}
    )


def _tensors(values: Any) -> list[Tensor]:
    flat = [item for v in values for item in (v if isinstance(v, list | tuple) else [v])]
    return [item for item in flat if isinstance(item, Tensor)]


def _needs_copy_to_view(x: Tensor, *shape: Any) -> bool:
    """Code that was written for contiguous maps may now be handed channels-last ones."""
    retypes = len(shape) == 1 and isinstance(shape[0], torch.dtype)
    return not retypes and not x.is_contiguous()


def _saturated(value: Any) -> Any:
    """Attention masks are filled with -1e9, which PyTorch refuses to write into FP16."""
    largest = torch.finfo(torch.float16).max
    if isinstance(value, Tensor) or not largest < abs(value) < math.inf:
        return value
    return largest if value > 0 else -largest


def _in_one_format(func: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(func, "__name__", "")
    if name == "__set__" or "out" in kwargs:
        return func(*args, **kwargs)
    if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
        target = args[0]
        if not isinstance(target, Tensor) or target.dtype not in FLOATS:
            return func(*args, **kwargs)
        return _call(func, Storage(target.dtype, target.dtype), args, kwargs)
    return _call(func, WIDE, args, kwargs)


def _product(func: Any, args: Any, kwargs: Any, numerics: Numerics | None) -> Any:
    operands = _tensors((*args, *kwargs.values()))
    if numerics is None or any(each.dtype not in FLOATS and _is_number(each) for each in operands):
        return _call(func, WIDE, args, kwargs)
    store = numerics.storage
    if func is F.linear and (found := _linear_operands(*args, **kwargs)):
        return linear(*found, numerics, None)
    if func in _CONVOLUTIONS and (windowed := _convolution_operands(*args, **kwargs)):
        return convolve(*windowed[:3], numerics, windowed[3], None)

    def feed(x: Tensor) -> Tensor:
        return numerics.forward.feed(store(x)) if x.dtype in FLOATS else x

    converted: dict[int, Tensor] = {}  # Attention projects once if query, key and value are one.
    for operand in operands:
        if id(operand) not in converted:
            converted[id(operand)] = feed(operand)
    with numerics.forward.flags():
        return each_tensor(store, _call(func, lambda x: converted[id(x)], args, kwargs))


def _is_number(x: Tensor) -> bool:
    """Whether it is an operand that must keep its type, and not a mask."""
    return x.dtype != torch.bool


def _linear_operands(
    input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None] | None:
    return (input, weight, bias) if weight.dim() == 2 else None


def _convolution_operands(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> tuple[Tensor, Tensor, Tensor | None, Window] | None:
    if isinstance(padding, str):
        return None
    axes = weight.dim() - 2

    def per_axis(value: Any) -> tuple[int, ...]:
        values = (value,) if isinstance(value, int) else tuple(value)
        return values * axes if len(values) == 1 else values

    sizes = (per_axis(stride), per_axis(padding), per_axis(dilation))
    return input, weight, bias, Window(*sizes, False, (0,) * axes, groups)
