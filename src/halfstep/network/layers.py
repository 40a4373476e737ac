"""The `nn.Module` of each node of a network."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ir import arithmetic, maps, ops
from halfstep.ir.graph import Op, Shape
from halfstep.kernels.cpu import fused_bn_act
from halfstep.kernels.cpu.pool import Pooling
from halfstep.network.activations import activate
from halfstep.network.operations import IN_TRAINING, REFERENCE, blur, pool
from halfstep.tracing.tracer import counted_batch_norm


class NodeModule(nn.Module):
    """The module of one node. A precision plan treats it and its children as one layer."""

    fuses = False
    """Set by a plan under which fused CPU kernels may stand in for PyTorch's operations."""

    def __init__(self, op: Op, shapes: Sequence[Shape] = ()) -> None:
        super().__init__()
        self.op = op
        self.layer_kind, self.fp32_output = op.kind, op.fp32_output

    def extra_repr(self) -> str:
        return repr(self.op)


class FunctionModule(NodeModule):
    """Has each of the operation's tensors as a parameter, in FP32 whatever its input's type."""

    def __init__(self, op: Op, shapes: Sequence[Shape]) -> None:
        super().__init__(op)
        self._keys = tuple(op.tensors(shapes))
        for key, shape in op.tensors(shapes).items():
            self.register_parameter(key, nn.Parameter(torch.ones(shape)))

    def forward(self, *inputs: Tensor) -> Tensor:
        function = (IN_TRAINING if self.training else REFERENCE)[type(self.op)]
        return function(self.op, *inputs, **{key: getattr(self, key) for key in self._keys})


class Pool(NodeModule):
    op: ops.Pool

    def forward(self, x: Tensor) -> Tensor:
        op, pooled = self.op, None
        if self.fuses and self.training and op.mode == "max" and op.is_plain:
            pooled = fused_bn_act.max_pool(x, Pooling(op.kernel, op.stride, op.padding))
        return pool(op, x) if pooled is None else pooled


def _batch_norm(op: ops.BatchNorm, channels: int) -> nn.BatchNorm2d:
    norm = nn.BatchNorm2d(channels, op.eps, op.momentum)
    # With a fixed momentum the counter is never read, and no model file has a place for it.
    norm.num_batches_tracked = None
    norm.register_load_state_dict_pre_hook(_drop_counter)
    return norm


def _drop_counter(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
    """PyTorch adds the counter to any state that does not say which release wrote it."""
    state.pop(f"{prefix}num_batches_tracked", None)


class BatchNorm(NodeModule):
    def __init__(self, op: ops.BatchNorm, shapes: Sequence[Shape]) -> None:
        super().__init__(op)
        self.norm = _batch_norm(op, shapes[0][0])

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x)


class Conv(NodeModule):
    def __init__(self, op: ops.Conv, shapes: Sequence[Shape]) -> None:
        super().__init__(op)
        self.conv = nn.Conv2d(
            shapes[0][0],
            op.filters,
            op.kernel,
            op.stride,
            op.padding,
            op.dilation,
            op.groups,
            op.bias,
        )
        self.norm = _batch_norm(op.norm, op.filters) if op.norm else None
        self.activation = op.activation

    def forward(self, x: Tensor) -> Tensor:
        return self.finish(self.conv(x))

    def finish(self, sums: Tensor) -> Tensor:
        """Batch norm and activation. Graph mode puts a fused kernel in its place."""
        if self.fuses and self.norm is not None:
            function, slope = self.activation.function, self.activation.slope
            if (fused := fused_bn_act.batch_norm(sums, self.norm, function, slope)) is not None:
                return fused
        if self.norm is None:
            return activate(sums, self.activation)
        if self.activation.function == "leaky" and self.activation.slope >= 0:
            # In place, the backward pass keeps one tensor fewer.
            return F.leaky_relu_(self.norm(sums), self.activation.slope)
        return activate(self.norm(sums), self.activation)

    def extra_repr(self) -> str:
        return self.activation.function


class AntialiasedConv(Conv):
    op: maps.Antialiased

    def __init__(self, op: maps.Antialiased, conv: ops.Conv, shapes: Sequence[Shape]) -> None:
        super().__init__(conv, shapes)
        self.op, self.layer_kind = op, op.kind

    def forward(self, x: Tensor) -> Tensor:
        return blur(self.op, super().forward(x))


class Linear(NodeModule):
    def __init__(self, op: ops.Linear, shapes: Sequence[Shape]) -> None:
        super().__init__(op)
        self.linear = nn.Linear(torch.Size(shapes[0]).numel(), op.features, op.bias)
        self.norm = _batch_norm(op.norm, op.features) if op.norm else None
        self.activation = op.activation

    def forward(self, x: Tensor) -> Tensor:
        x = self.linear(x.flatten(1))[:, :, None, None]
        return activate(x if self.norm is None else self.norm(x), self.activation)

    def extra_repr(self) -> str:
        return self.activation.function


class Deconv(NodeModule):
    def __init__(self, op: maps.Deconv, shapes: Sequence[Shape]) -> None:
        super().__init__(op)
        self.deconv = nn.ConvTranspose2d(
            *(shapes[0][0], op.filters, op.kernel, op.stride, op.padding),
            output_padding=op.output_padding,
            groups=op.groups,
            bias=op.bias,
            dilation=op.dilation,
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.deconv(x)


class CountedBatchNorm(NodeModule):
    op: arithmetic.CountedBatchNorm

    def __init__(self, op: arithmetic.CountedBatchNorm, shapes: Sequence[Shape]) -> None:
        super().__init__(op)
        self.layer_kind = "BatchNorm"
        self.norm = _Statistics(shapes[0][0], op.affine)

    def forward(self, x: Tensor) -> Tensor:
        op, norm = self.op, self.norm
        if op.statistics == "stored" or (op.statistics is None and not self.training):
            stored = (norm.running_mean, norm.running_var)
            return F.batch_norm(x, *stored, norm.weight, norm.bias, eps=op.eps)
        if not self.training:  # `F.batch_norm` refuses a batch of one value.
            cudnn = torch.backends.cudnn.enabled
            return torch.batch_norm(x, norm.weight, norm.bias, None, None, True, 0.0, op.eps, cudnn)
        # The momentum stays a tensor on the device, since reading it would make the step wait.
        share = 1 / norm.count.mul_(op.decay).add_(1)
        statistics = (norm.running_mean, norm.running_var)
        return counted_batch_norm(x, *statistics, norm.weight, norm.bias, share, op.eps)


class _Statistics(nn.Module):
    running_mean: Tensor
    running_var: Tensor
    count: Tensor

    def __init__(self, channels: int, affine: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels)) if affine else None
        self.bias = nn.Parameter(torch.zeros(channels)) if affine else None
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))
        self.register_buffer("count", torch.zeros(1))


_MODULES: dict[type[Op], type[NodeModule]] = {
    ops.Pool: Pool,
    ops.BatchNorm: BatchNorm,
    ops.Conv: Conv,
    ops.Linear: Linear,
    maps.Deconv: Deconv,
    arithmetic.CountedBatchNorm: CountedBatchNorm,
}


def build_layer(op: Op, input_shapes: Sequence[Shape]) -> NodeModule:
    """The module for `op`, called with one tensor for each input. Its tensors await loading."""
    if isinstance(op, maps.Antialiased) and isinstance(op.op, ops.Conv):
        return AntialiasedConv(op, op.op, input_shapes)
    return _MODULES.get(type(op), FunctionModule)(op, input_shapes)
