"""The operations that a module's own code calls, made safe for 16-bit tensors.

Convolutions and matmuls run as the layer's settings say. Operations that need range run in FP32.
The rest follow their inputs, and where PyTorch would refuse two formats at once they get one.
Activation checkpointing runs code a second time, and that gets the same treatment.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from halfstep.kernels.cpu import saved
from halfstep.precision import fused_layers
from halfstep.precision.context import (
    Context,
    current,
    in_own_autocast,
    is_checkpoint,
)
from halfstep.precision.conv_matmul import Numerics, Window, convolve, linear
from halfstep.precision.layout import in_plain_layout, make_contiguous
from halfstep.precision.storage import FLOATS, TO_FP32, Storage, each_once, each_tensor
from halfstep.torch_compat import (
    autocast_depth,
    base_of,
    is_reentrant_checkpoint,
    no_torch_function,
    replace_saved_tensor_hooks,
    saved_tensor_hooks,
)


def _names(text: str) -> frozenset[str]:
    """By name, one entry covers `torch.exp`, `Tensor.exp`, and their like in `nn.functional`."""
    return frozenset(text.split())


_CONVOLUTIONS = _names("conv1d conv2d conv3d")
_CONVS_AND_MATMULS = _CONVOLUTIONS | _names(
    """conv_transpose1d conv_transpose2d conv_transpose3d linear bilinear matmul __matmul__
    __rmatmul__ mm bmm mv addmm addbmm baddbmm addmv einsum tensordot
    scaled_dot_product_attention multi_head_attention_forward"""
)
_IN_FP32 = _names(
    """exp exp2 expm1 sinh cosh tan pow __pow__ __rpow__ square reciprocal __rdiv__ rsqrt
    log log2 log10 log1p logit erfinv acos asin sigmoid softmax log_softmax softmin gumbel_softmax
    logsumexp logcumsumexp sum nansum prod cumsum cumprod dot var std var_mean std_mean cov corrcoef
    norm renorm normalize dist cdist pdist pairwise_distance cosine_similarity local_response_norm
    lp_pool1d lp_pool2d lp_pool3d avg_pool3d grid_sample affine_grid quantile histc
    polar complex view_as_complex stft inverse pinverse det logdet slogdet svd
    cross_entropy binary_cross_entropy binary_cross_entropy_with_logits kl_div"""
)
_FAMILIES_IN_FP32 = ("linalg_", "fft_", "special_")
# These take two formats as they are: they promote, or read only the other tensor's shape or type.
_ANY_FORMATS = _names(
    """add sub mul div __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ cat stack
    add_ sub_ mul_ div_ __iadd__ __isub__ __imul__ __itruediv__ copy_ set_ __set__ to type_as
    view_as reshape_as expand_as resize_as_ new_tensor is_set_to batch_norm"""
)
_NOISE = _names("dropout alpha_dropout rand_like randn_like bernoulli rrelu")
_SEE_GRADIENTS = _names("backward grad register_hook retain_grad")
_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


@contextmanager
def running(context: Context, mixed: bool, fuses: bool) -> Iterator[None]:
    """Around the model's code in an eager pass. Unless it is `mixed`, nothing is treated."""
    before, current.context = current.context, context
    try:
        with saved.sharing(fuses), Functional(None) if mixed else nullcontext():
            yield
    finally:
        current.context = before


def follow_checkpoints(context: Context) -> None:
    """Where a checkpointed function has begun, sees to it that it is recomputed as it runs now."""
    pack, unpack = saved_tensor_hooks()
    if pack is context.pack:
        return
    context.pack = pack
    if context.depth is None:
        context.depth = autocast_depth() - context.depth_offset
    saved.forget()  # The second run will not find what was saved outside.
    if is_checkpoint(pack) and not isinstance(unpack, partial):
        context.checkpoints, offset = True, autocast_depth() - context.depth
        then = replace(context, depth=None, depth_offset=offset, recomputing=True, extremes=None)
        replace_saved_tensor_hooks(pack, partial(_unpack, then, saved.is_sharing(), unpack))


def _unpack(then: Context, fuses: bool, unpack: Callable[[Any], Tensor], packed: Any) -> Tensor:
    context = replace(then, pack=saved_tensor_hooks()[0], choices={}, copies=[])
    with running(context, then.variant != "plain", fuses):
        return unpack(packed)


def follow_reentrant_checkpoints(context: Context, nodes: Iterable[Any], fuses: bool) -> None:
    """The same for the checkpoints that are nodes of the graph, once the pass has ended."""
    for node in filter(is_reentrant_checkpoint, nodes):
        node.run_function = partial(_recompute, context, fuses, node.run_function)


def _recompute(then: Context, fuses: bool, function: Callable[..., Any], *args: Any) -> Any:
    context = Context(then.runtime, then.variant, autocast_depth(), recomputing=True)
    context.contiguous = then.contiguous
    with running(context, True, fuses):
        return function(*args)


class Functional(TorchFunctionMode):
    """Casts the operands of the functional operations in a model's own code, like autocast."""

    def __init__(self, numerics: Numerics | None) -> None:
        """`numerics` serves a traced pass. An eager one has them in its context.

        None: convolutions and matmuls run in FP32, and nothing else is cast without need.
        """
        super().__init__()
        self.numerics = numerics

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, numerics = _name_of(func), kwargs or {}, self.numerics
        if not torch.compiler.is_compiling() and (context := current.context) is not None:
            if name == "detach" or func == _DATA:
                saved.forget(args[0])  # It may now be changed unseen.
            elif name in _SEE_GRADIENTS:
                context.exposed = f"the model's code calls {name}"
            elif name in _NOISE and args and kwargs.get("training", True) and kwargs.get("p", 1):
                args = (in_plain_layout(args[0], context, kwargs.get("inplace", False)), *args[1:])
            elif name == "group_norm" and args and torch.is_grad_enabled():
                # PyTorch's backward pass crashes on a channels-last map that needs no gradient.
                args = (args[0] if args[0].requires_grad else args[0].contiguous(), *args[1:])
            if name != "__get__" and any(isinstance(x, Tensor | list | tuple) for x in args):
                follow_checkpoints(context)
            numerics = context.numerics
        if name == "__get__" or name in _ANY_FORMATS or name in _SEE_GRADIENTS:
            return func(*args, **kwargs)
        if kwargs.get("out") is not None:
            return func(*args, **kwargs)
        if name in _CONVS_AND_MATMULS:
            # The code around this layer may have a mode too, which must not treat it again.
            with no_torch_function():
                return _conv_or_matmul(func, args, kwargs, None if in_own_autocast() else numerics)
        if not torch.compiler.is_compiling() and func in fused_layers.FUNCTIONS:
            with no_torch_function():
                if (fused := fused_layers.FUNCTIONS[func](*args, **kwargs)) is not None:
                    return fused
        if name in _IN_FP32 or name.startswith(_FAMILIES_IN_FP32) or name.endswith("_loss"):
            return _call(func, TO_FP32, args, kwargs)
        if name == "view" and _needs_copy_to_view(*args):
            return _view(*args, *kwargs.values())
        if name.startswith("masked_fill") and len(args) == 3 and args[0].dtype == torch.float16:
            return func(*args[:2], _saturated(args[2]))
        tensors = _tensors((*args, *kwargs.values()))
        if len(tensors) < 2 or len({x.dtype for x in tensors if x.dtype in FLOATS}) < 2:
            return func(*args, **kwargs)
        return _in_one_format(func, args, kwargs)


def _name_of(func: Any) -> str:
    # Formatting it makes it a constant to the compiler, which otherwise cannot call its methods.
    return f"{func.__name__}"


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


def _view(x: Tensor, *shape: Any) -> Tensor:
    result = x.reshape(*shape)
    if torch.compiler.is_compiling() or result.data_ptr() == x.data_ptr():
        return result
    # The code may go on to write through the view, which a copy would not pass on.
    if base_of(x) is None:
        return make_contiguous(x, always=True).view(*shape)
    if current.context is not None:
        current.context.copies.append(result)
    return result


def _saturated(value: Any) -> Any:
    """Attention masks are filled with -1e9, which PyTorch refuses to write into FP16."""
    largest = torch.finfo(torch.float16).max
    if isinstance(value, Tensor) or not largest < abs(value) < math.inf:
        return value
    return largest if value > 0 else -largest


def _in_one_format(func: Any, args: Any, kwargs: Any) -> Any:
    name = _name_of(func)
    if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
        target = args[0]
        if not isinstance(target, Tensor) or target.dtype not in FLOATS:
            return func(*args, **kwargs)
        return _call(func, Storage(target.dtype, target.dtype), args, kwargs)
    return _call(func, TO_FP32, args, kwargs)


def _conv_or_matmul(func: Any, args: Any, kwargs: Any, numerics: Numerics | None) -> Any:
    operands = _tensors((*args, *kwargs.values()))
    if numerics is None or any(each.dtype not in FLOATS and _is_number(each) for each in operands):
        return _call(func, TO_FP32, args, kwargs)
    store = numerics.storage
    if _name_of(func) == "linear" and (found := _linear_operands(*args, **kwargs)):
        return linear(*found, numerics)
    if _name_of(func) in _CONVOLUTIONS and (windowed := _convolution_operands(*args, **kwargs)):
        return convolve(*windowed[:3], numerics, windowed[3])

    if numerics.scales_gradient:  # Only the two above can scale a gradient for themselves.
        return each_tensor(store, _call(func, each_once(store), args, kwargs))

    def feed(x: Tensor) -> Tensor:
        return numerics.forward.feed(store(x)) if x.dtype in FLOATS else x

    with numerics.forward.flags():
        return each_tensor(store, _call(func, each_once(feed), args, kwargs))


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
    return input, weight, bias, Window.of(weight.dim() - 2, stride, padding, dilation, groups)
