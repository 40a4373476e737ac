"""Runs a module once in plain FP32, without any effect, and records its PyTorch calls."""

import gc
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from halfstep.torch_compat import (
    TorchDispatchMode,
    buffers_of,
    seen_through,
    tree_flatten,
    tree_leaves,
    version_of,
)
from halfstep.tracing.purity import SCALARS, Untraceable, Watch
from halfstep.tracing.trace import Call, Running, Trace, Value, normalized, replaced

# fmt: off
_METADATA = frozenset({
    "shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_nested", "is_sparse",
    "is_meta", "size", "dim", "ndimension", "numel", "stride", "is_contiguous", "__len__",
    "is_floating_point", "is_complex", "element_size", "__hash__", "promote_types", "result_type",
})
_REFUSED = frozenset({
    "backward", "register_hook", "retain_grad", "requires_grad_", "detach_", "set_", "resize_",
    "instance_norm", "batch_norm", "binary_cross_entropy", "__set__", "squeeze_", "unsqueeze_",
    "transpose_", "t_", "as_strided", "as_strided_", "tensor_split",
})
_ASSIGNMENTS = frozenset({
    "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__",
})
# fmt: on
_MIND_LAYOUT = (Tensor.view, torch.view_as_complex, F.group_norm, torch.group_norm)
"""PyTorch's group norm crashes in the backward pass on a channels-last map without a gradient."""
_LARGE = 1 << 16
_OF_THE_DATA = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


def counted_batch_norm(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Any, bias: Any, share: Tensor, eps: float
) -> Tensor:
    """Training's batch norm with a momentum that is a tensor, as one call for a trace."""
    if not torch.compiler.is_compiling() and has_torch_function((x,)):
        arguments = (x, mean, variance, weight, bias, share, eps)
        return handle_torch_function(counted_batch_norm, (x,), *arguments)
    # At momentum 1 these become the batch's own. `F.batch_norm` refuses a batch of one value.
    own = torch.zeros_like(mean), torch.zeros_like(variance)
    y = torch.batch_norm(x, weight, bias, *own, True, 1.0, eps, torch.backends.cudnn.enabled)
    mean.lerp_(own[0], share)
    variance.lerp_(torch.zeros_like(mean) if x.numel() == x.shape[1] else own[1], share)
    return y


class Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.watch = Watch()
        self.layers: list[str] = []
        """The names of the modules that are running, outermost first."""
        self._trace = Trace(self.watch.guards, [], {}, [], [], None)  # type: ignore[arg-type]
        self._values: dict[int, tuple[Value, int, weakref.ref[Tensor]]] = {}
        """By a tensor's identity: its present value, and the version that has it."""
        self._outside: set[int] = set()
        """The memory of the inputs and of the held tensors."""
        self._exposed: set[int] = set()
        """The same without the weights."""
        self._shadows: dict[int, Tensor] = {}
        """A copy of each buffer that the module changes, which is changed in its place."""
        self._stale: set[int] = set()
        """The memory of those buffers."""

    def trace(
        self, module: nn.Module, known: Collection[nn.Module], run: Callable[..., Any], inputs: Any
    ) -> Trace:
        """`run` calls the module with `inputs`, its args and kwargs. Only `known` ones may run."""
        # A new thread has none of the caller's modes, hooks or profiler.
        with torch.random.fork_rng([]), ThreadPoolExecutor(1) as thread:
            thread.submit(self._record, module, run, inputs).result()
        if any(each not in known for each in self.watch.modules):
            raise Untraceable("it uses a module that lies outside it")
        return self._trace

    def _record(self, module: nn.Module, run: Callable[..., Any], inputs: Any) -> None:
        trace, (leaves, structure) = self._trace, tree_flatten(inputs)
        inputs = structure.unflatten(leaves)  # The code may change its lists.
        trace.inputs = [self._from_outside(x) for x in leaves if isinstance(x, Tensor)]
        self.watch.reach(module)
        collects = gc.isenabled()
        gc.disable()  # A finaliser would look like the module's own code.
        try:
            with self, self.watch.following():
                result = run(*inputs[0], **inputs[1])
        except Exception as error:  # The eager pass will raise it for the caller.
            raise Untraceable(f"it raised a {type(error).__name__}") from None
        finally:
            if collects:
                gc.enable()
            if not self.watch.guards.hold():
                self.watch.undo()
                raise Untraceable("its code changes a list or a dictionary")
        if self.watch.refusal:  # The code has caught it.
            raise self.watch.refusal
        if [*map(id, tree_leaves(inputs))] != [*map(id, leaves)]:
            raise Untraceable("it changes a list or a dictionary that it is given")
        results, trace.structure = tree_flatten(result)
        if not all(isinstance(each, (Tensor, *SCALARS)) for each in results):
            raise Untraceable("it returns an object that is no tensor, list or dictionary")
        trace.results = replaced(results, Tensor, self._value_of)
        made = {
            id(x): _memory(x)
            for x in results
            if isinstance(x, Tensor) and id(x) not in map(id, leaves)
        }
        if len({*made.values()} - self._outside) < len(made):
            raise Untraceable("its outputs share memory with other tensors")
        for key, shadow in self._shadows.items():
            trace.stores[self._values[key][0]] = self._value_of(shadow)
        changed = {x for call in trace.calls if call.running for x in call.running[:2]}
        changed |= {value for value, x in trace.held.items() if any(x is y for y in trace.counters)}
        if any(each in changed for call in trace.calls for each in call.inputs):
            raise Untraceable("it reads statistics that it also changes")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _METADATA or (name == "_assert" and not isinstance(args[0], Tensor)):
            return func(*args, **(kwargs or {}))
        if func is F.multi_head_attention_forward:
            with self:
                return seen_through(func)(*args, **kwargs)
        with self.watch.following(False), torch.no_grad():
            if func is F.batch_norm:
                return self._batch_norm(*args, **kwargs)
            if func is counted_batch_norm:
                x, mean, variance, weight, bias, share, eps = args
                return self._batch_norm(x, mean, variance, weight, bias, True, share, eps)
            if func in (F.dropout, F.dropout2d):
                return self._dropout(func, *args, **kwargs)
            unknown = func.__name__ == "__get__" and name not in ("T", "mT")
            if unknown or name in _REFUSED or (kwargs and kwargs.get("out") is not None):
                raise Untraceable(f"its code uses {name}")
            return self._call(name, func, args, kwargs or {})

    def _call(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        in_place = name in _ASSIGNMENTS or kwargs.get("inplace") or name[-1] == "_" != name[-2:-1]
        if name in ("view_as", "reshape_as", "expand_as"):
            func, args = getattr(Tensor, name[:-3]), (args[0], tuple(args[1].shape))
        elif name.startswith("new_") or name.endswith("_like"):
            args = (self._stand_in(args[0], () if name.startswith("new_") else None), *args[1:])
        if in_place and not kwargs and self._counts(name, *args):
            return args[0]
        if in_place and self._value_of(args[0]) and _memory(args[0]) in self._outside:
            self._shadow(args[0])
        args = replaced(args, Tensor, lambda x: self._shadows.get(id(x), x))
        kwargs = replaced_values(kwargs, lambda x: self._shadows.get(id(x), x))
        call = Call(
            func,
            replaced(args, Tensor, self._value_of),
            replaced_values(kwargs, self._value_of),
            [],
            self.layers[-1],
            bool(in_place),
        )
        if func is Tensor.view and not (kwargs or isinstance(args[-1], torch.dtype)):
            call.function = Tensor.reshape  # The programs' maps are channels-last.
        others = [x for x in tree_leaves((args[bool(in_place) :], kwargs)) if isinstance(x, Tensor)]
        others = [x for x in others if not in_place or _memory(x) != _memory(args[0])]
        versions = [*map(version_of, others)]
        with _Operations() as operations:
            slow = func in (F.conv2d, normalized) and args
            result = _on_one_sample(func, *args, **kwargs) if slow else func(*args, **kwargs)
        self._trace.draws |= operations.draws
        if operations.draws or call.function in _MIND_LAYOUT:
            call.minds_layout = bool(args) and isinstance(args[0], Tensor)
        if versions != [*map(version_of, others)]:
            raise Untraceable(f"{name} changes one of its operands")
        results = args[:1] if in_place else result if isinstance(result, tuple | list) else [result]
        if not all(isinstance(each, Tensor) for each in results):
            raise Untraceable(f"its code uses {name}")
        if not in_place and any(each is x for each in results for x in others):
            if len(results) > 1 or not isinstance(result, Tensor):
                raise Untraceable(f"{name} returns one of its operands")
            return result  # Such as `contiguous` or `float`, with nothing to do.
        call.outputs = [self._bind(each) for each in results]
        self._trace.calls.append(call)
        return result

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: Any = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            arguments = (input, running_mean, running_var, weight, bias, False, 0.0, eps)
            return self._call("frozen", F.batch_norm, arguments, {})
        if input.numel() <= input.shape[1] or not eps > 0:
            raise Untraceable("a batch norm has no variance to divide by")
        y = self._call("normalized", normalized, (input, weight, bias, eps), {})
        if running_mean is not None:
            if not all(id(each) in self.watch.tensors for each in (running_mean, running_var)):
                raise Untraceable("a batch norm has statistics that are no buffers")
            running = replaced((running_mean, running_var, momentum), Tensor, self._value_of)
            self._trace.calls[-1].running = Running(*running)
        return y

    def _dropout(
        self, func: Any, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        """The same noise as PyTorch's, drawn apart so that only its product depends on `x`."""
        if not training or p == 0:
            return x
        if not 0 < p < 1 or (func is F.dropout2d and x.dim() != 4):
            return self._call("dropout", func, (x,), {"p": p, "inplace": inplace})
        noise = self._stand_in(x, None if func is F.dropout else (*x.shape[:2], 1, 1))
        for method in (Tensor.bernoulli_, Tensor.div_):
            self._call(method.__name__, method, (noise, 1 - p), {})
        product = Tensor.mul_ if inplace else Tensor.mul
        return self._call(product.__name__, product, (x, noise), {})

    def _stand_in(self, x: Tensor, shape: tuple[int, ...] | None) -> Tensor:
        like = (
            torch.empty_like(x, device="meta")
            if shape is None
            else torch.empty(shape, device="meta")
        )
        layout = (tuple(like.shape), like.stride())
        return self._call("empty", torch.empty_strided, layout, {"dtype": x.dtype})

    def _counts(self, name: str, x: Tensor, *rest: Any) -> bool:
        """Whether it is `num_batches_tracked.add_(1)`. One call serves all of those."""
        counts = name == "add_" and x.dtype == torch.int64 and type(rest[0]) is int and rest == (1,)
        if counts := counts and self._is_buffer(x) and id(x) not in self._shadows:
            self._value_of(x)
            self._trace.counters.append(x)
        return counts

    def _is_buffer(self, x: Tensor) -> bool:
        return any(x is each for m in self.watch.modules for each in buffers_of(m).values())

    def _shadow(self, x: Tensor) -> None:
        if not self._is_buffer(x) or x.requires_grad:
            raise Untraceable("it changes its input or a weight in place")
        if id(x) not in self._shadows:
            self._shadows[id(x)] = self._call("clone", Tensor.clone, (x,), {})
            self._stale.add(_memory(x))

    def _bind(self, x: Tensor) -> Value:
        usual = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_nested
        if not (usual and x.is_cpu and x.numel()) or x.is_inference():
            raise Untraceable(
                "it uses a tensor that is empty, sparse or of another class or device"
            )
        if x.dtype.itemsize == 2 and x.is_floating_point():
            raise Untraceable("its code has 16-bit tensors of its own")
        self._values[id(x)] = (value := Value.of(x)), version_of(x), weakref.ref(x)
        if _memory(x) in self._exposed:
            self._trace.exposed.add(value)
        return value

    def _is_bound(self, x: Tensor) -> bool:
        return id(x) in self._values and self._values[id(x)][2]() is x

    def _from_outside(self, x: Tensor) -> Value:
        if not isinstance(x, nn.Parameter) and x.layout == torch.strided:
            self._exposed.add(_memory(x))
        value = self._values[id(x)][0] if self._is_bound(x) else self._bind(x)
        self._outside.add(_memory(x))
        return value

    def _value_of(self, x: Tensor) -> Value:
        if not self._is_bound(x):
            if id(x) not in self.watch.tensors:
                raise Untraceable("it uses a tensor that PyTorch's functions did not make")
            self._trace.held[self._from_outside(x)] = x
        value, version, _ = self._values[id(x)]
        if version != version_of(x) or (_memory(x) in self._stale and id(x) not in self._shadows):
            raise Untraceable("it writes through a view")
        return value


def replaced_values(named: dict[str, Any], function: Callable[[Tensor], Any]) -> dict[str, Any]:
    return {key: replaced(value, Tensor, function) for key, value in named.items()}


class _Operations(TorchDispatchMode):
    """Refuses an operation that could give the code another way to go in another pass."""

    draws = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        by_numbers = func is torch.ops.aten.index.Tensor and all(
            each is None or each.dtype == torch.int64 for each in args[1]
        )
        if not by_numbers and any(tag in func.tags for tag in _OF_THE_DATA):
            raise Untraceable("what its code does depends on the data")
        if func.namespace != "aten" or (kwargs and kwargs.get("generator") is not None):
            raise Untraceable(f"its code uses {func.__name__}")
        self.draws |= torch.Tag.nondeterministic_seeded in func.tags
        return func(*args, **(kwargs or {}))


def _on_one_sample(func: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A trace needs only shapes and strides. NumPy's zeros take no memory until they are used."""
    if x.dim() != 4 or len(x) == 1 or x.numel() < _LARGE or x.dtype != torch.float32:
        return func(x, *args, **kwargs)
    one = func(x[:1], *args, **kwargs)
    zeros = torch.from_numpy(np.zeros(len(x) * one.numel(), np.float32))
    batch = zeros.as_strided((len(x), *one.shape[1:]), (one.numel(), *one.stride()[1:])).detach()
    batch[:1] = one
    return batch


def _memory(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
