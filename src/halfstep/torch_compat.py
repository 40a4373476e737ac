"""The private names of PyTorch that Halfstep needs. No other file uses one; a test checks that.

After an upgrade of PyTorch, this is the file to check.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from operator import attrgetter, methodcaller
from types import FunctionType
from typing import Any

import torch
from torch import _C, Tensor, _ops, nn
from torch.nn.modules import batchnorm, conv, dropout, loss
from torch.nn.modules import module as registry
from torch.utils import _python_dispatch, _pytree

# Nested containers.
TreeSpec = _pytree.TreeSpec
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only

# One kernel for a list of tensors.
foreach_copy_, foreach_lerp_ = torch._foreach_copy_, torch._foreach_lerp_
foreach_mul, foreach_mul_ = torch._foreach_mul, torch._foreach_mul_
foreach_norm, foreach_add_ = torch._foreach_norm, torch._foreach_add_
foreach_check_and_unscale_ = torch._amp_foreach_non_finite_check_and_unscale_

# Operators, and the modes that intercept them.
OpOverload = _ops.OpOverload
OpOverloads = _ops.OpOverload | _ops.OpOverloadPacket
HigherOrderOperator = _ops.HigherOrderOperator
TorchDispatchMode = _python_dispatch.TorchDispatchMode
no_torch_function, no_torch_dispatch = _C.DisableTorchFunction, _C._DisableTorchDispatch
no_dispatch_modes = _python_dispatch._disable_current_modes
function_modes, dispatch_depth = (
    torch.overrides._get_current_function_mode_stack,
    _C._len_torch_dispatch_stack,
)
schema_of: Callable[[Any], Any] = attrgetter("_schema")
TO_COPY, UNSAFE_VIEW = torch.ops.aten._to_copy.default, torch.ops.aten._unsafe_view.default

# Tensors.
version_of: Callable[[Tensor], int] = attrgetter("_version")
base_of: Callable[[Tensor], Any] = attrgetter("_base")
gradient_hooks_of: Callable[[Tensor], Any] = attrgetter("_backward_hooks")
sparse_values: Callable[[Tensor], Tensor] = methodcaller("_values")

# Modules. The tables are the module's own, and much faster to read than `named_buffers`.
ConvNd = conv._ConvNd
BatchNorm, NormBase = batchnorm._BatchNorm, batchnorm._NormBase
DropoutNd, Loss = dropout._DropoutNd, loss._Loss
buffers_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
children_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
parameters_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
_FORWARD = ("_forward_pre_hooks", "_forward_hooks")
_HOOKS = (*_FORWARD, "_backward_pre_hooks", "_backward_hooks")
Hooks = tuple[dict[int, Any], ...]
forward_hooks_of: Callable[[nn.Module], Hooks] = attrgetter(*_FORWARD)
hooks_of: Callable[[nn.Module], Hooks] = attrgetter(*_HOOKS)
GLOBAL_HOOKS: Hooks = tuple(getattr(registry, f"_global{name}") for name in _HOOKS)
GLOBAL_FORWARD_HOOKS = GLOBAL_HOOKS[:2]
MODULE_CALL = ("_wrapped_call_impl", "_call_impl", "inner", "__getattr__")
"""The methods of `nn.Module` that lie between a call and `forward`, and that find its tensors."""
dict_version = _C._dynamo.guards.dict_version
"""A number that changes whenever a dictionary does."""
active_ddp = nn.parallel.DistributedDataParallel._get_active_ddp_module

# Autograd. It numbers its nodes as the forward pass makes them.
node_number: Callable[[Any], int] = methodcaller("_sequence_nr")
next_node_number, running_node = _C._autograd._get_sequence_nr, _C._current_autograd_node
backward_id, will_run = _C._current_graph_task_id, _C._will_engine_execute_node
retains_graph = _C._autograd._get_current_graph_task_keep_graph
after_backward = torch.autograd.Variable._execution_engine.queue_callback

# The public forms of these are slower, or refused once a program has frozen the global flags.
set_grad_enabled, set_cudnn_benchmark = _C._set_grad_enabled, _C._set_cudnn_benchmark
set_onednn_enabled = _C._set_mkldnn_enabled
EXTENSION_FILE = _C.__file__

_ON_A_GPU = [("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn")]
# Setting `float32_matmul_precision` also writes the CPU's flag, and reading it checks that one.
_TF32_FLAGS = [*_ON_A_GPU, ("mkldnn", "matmul")]
_get, _set = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter


class ModuleWithMoveHook(nn.Module):
    """Calls its `after_move` whenever its tensors have been moved or cast."""

    def after_move(self) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self.after_move()
        return self


def nodes_behind(outputs: Iterable[Tensor], start: int = 0) -> Iterator[Any]:
    """Each node once. It does not go past one that is older than node number `start`."""
    waiting: list[Any] = [*dict.fromkeys(x.grad_fn for x in outputs if x.grad_fn is not None)]
    seen = {None, *waiting}
    while waiting:
        yield (node := waiting.pop())
        for following, _ in node.next_functions if node_number(node) >= start else ():
            if following not in seen:
                seen.add(following)
                waiting.append(following)


def leaf_of(node: Any) -> Tensor | None:
    """The tensor whose `.grad` the node fills, if it is such a one."""
    return getattr(node, "variable", None)


def is_reentrant_checkpoint(node: Any) -> bool:
    return hasattr(node, "run_function")


def function_of(node: Any) -> Any:
    """The `autograd.Function` that made the node, or None."""
    return getattr(node, "_forward_cls", None)


def in_backward() -> bool:
    return backward_id() != -1


def saved_tensor_hooks() -> Any:
    """The innermost pack and unpack hooks, or two Nones."""
    return _C._autograd._top_saved_tensors_default_hooks(False) or (None, None)


def replace_saved_tensor_hooks(pack: Callable[..., Any], unpack: Callable[..., Any]) -> None:
    _C._autograd._pop_saved_tensors_default_hooks()
    _C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def seen_through(function: Any) -> Any:
    """A copy of one of `nn.functional` that a mode is not offered as a whole, but call by call."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, names, None, function.__defaults__)


def is_vmapped(x: Tensor) -> bool:
    return _C._functorch.is_legacy_batchedtensor(x) or _C._functorch.is_batchedtensor(x)


def in_function_transform() -> bool:
    """Whether `torch.func` or forward-mode AD is running."""
    return _C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def autocast_depth() -> int:
    """It counts `autocast(enabled=False)` too, which leaves no other trace."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


# What `torch.compiler.assume_constant_result` sets, without the second it takes to import Dynamo.
autocast_depth._dynamo_marked_constant = True  # type: ignore[attr-defined]


def may_have_compiled() -> bool:
    return "torch._dynamo" in sys.modules


def is_static_input(x: object) -> bool:
    """Whether Dynamo has found it among a module's parameters or buffers."""
    return isinstance(x, nn.Parameter) or hasattr(x, "_dynamo_static_input_type")


def module_inside_compiled(model: nn.Module) -> nn.Module | None:
    return model._modules.get("_orig_mod")


def inner_forward_of(kind: type) -> Any:
    """The method that a convolution's `forward` calls, which a subclass may replace."""
    return getattr(kind, "_conv_forward", None)


def padding_edges(module: ConvNd) -> list[int]:
    """What a convolution hands to `F.pad`, unless it pads with zeros."""
    return module._reversed_padding_repeated_twice


def output_padding_for(module: Any, *arguments: Any) -> list[int]:
    return module._output_padding(*arguments)


def cpu_16_bit_formats() -> frozenset[str]:
    """Those that the CPU has instructions to multiply. PyTorch converts others one by one."""
    queries = {"bf16": "_is_avx512_bf16_supported", "fp16": "_is_amx_fp16_supported"}
    return frozenset(name for name, query in queries.items() if getattr(torch.cpu, query, bool)())


def release_graph_pool(pool: Any) -> None:
    """After a failed capture of a CUDA graph."""
    with suppress(RuntimeError):
        _C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    _C._cuda_releasePool(torch.cuda.current_device(), pool)


def write_tf32_flags(allowed: bool) -> None:
    """Both sets: `allow_tf32` with `float32_matmul_precision`, and the newer `fp32_precision`.

    Reading an older flag raises while they disagree, and `torch.export` and Inductor read them.
    """
    _C._set_float32_matmul_precision("highest")
    _C._set_cublas_allow_tf32(allowed)
    _C._set_cudnn_allow_tf32(allowed)
    for flag in _ON_A_GPU:
        _set(*flag, "tf32" if allowed else "ieee")


def save_tf32_flags() -> Callable[[], None]:
    """Returns what restores them."""
    newer = [_get(*flag) for flag in _TF32_FLAGS]
    # With these values the older flags can be told apart, whatever mixture the program has set.
    for flag in _TF32_FLAGS:
        _set(*flag, "ieee" if flag[1] == "matmul" else "tf32")
    matmul = _C._get_float32_matmul_precision()
    try:
        cudnn = _C._get_cudnn_allow_tf32()
    except RuntimeError:
        cudnn = False

    def restore() -> None:
        _C._set_float32_matmul_precision(matmul)
        _C._set_cudnn_allow_tf32(cudnn)
        for flag, value in zip(_TF32_FLAGS, newer, strict=True):
            # A flag that followed `torch.backends.fp32_precision` goes on following it.
            _set(*flag, "none")
            if _get(*flag) != value:
                _set(*flag, value)

    return restore


def all_parameters(model: nn.Module) -> list[nn.Parameter]:
    """As `parameters()` in another order, and quicker, since it makes no names."""
    modules, seen = [model], {model}
    for module in modules:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
    found = (each for module in modules for each in module._parameters.values())
    return [*{id(each): each for each in found if each is not None}.values()]


def corrupts_heap(weight: Tensor, stride: Any) -> bool:
    """Whether oneDNN's backward pass does, given channels-last maps: for a thin, strided 1x1."""
    strided = stride not in (1, (1,), (1, 1), [1], [1, 1])
    return strided and weight.is_cpu and weight.shape[2:] == (1, 1) and weight.shape[1] < 16


def safe_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    *rest: Any,
    **named: Any,
) -> Tensor:
    if corrupts_heap(weight, stride):
        input, stride, padding = subsampled(input, stride, padding), 1, 0
    return torch.conv2d(input, weight, bias, stride, padding, *rest, **named)


def subsampled(x: Tensor, stride: Any, padding: Any) -> Tensor:
    """The pixels that a 1x1 convolution reads."""
    (down, across), (rows, columns) = (
        (*each, *each)[:2] if isinstance(each, tuple | list) else (each, each)
        for each in (stride, 0 if padding == "valid" else padding)
    )
    return nn.functional.pad(x, (columns, columns, rows, rows))[..., ::down, ::across]
