"""What lowering one step of a schedule has to work with."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

from numpy.typing import NDArray

from halfstep.backends.cpu.placement import Placement
from halfstep.ir.graph import Shape
from halfstep.ir.ops import LINEAR, activation_of
from halfstep.ir.schedule import ScheduleStep
from halfstep.kernels.native import abi
from halfstep.kernels.native.abi import Function
from halfstep.kernels.native.assembler import SHORT, Assembler, pitch
from halfstep.kernels.native.views import Order, View, simplified


@dataclass(frozen=True)
class Site:
    code: Assembler
    placement: Placement
    step: ScheduleStep
    values: Mapping[str, View]
    """Every value that has been computed so far."""
    shape: Shape
    """Of the result, with the batch axis."""
    tensors: Mapping[str, NDArray[Any]]

    @property
    def inputs(self) -> list[View]:
        return [self.values[name] for name in self.step.node.inputs]

    @property
    def x(self) -> View:
        return self.values[self.step.node.inputs[0]]

    @property
    def activation(self) -> abi.Activation | None:
        """The operation's own, or the one fused into it. None if the library lacks it."""
        own = activation_of(self.step.node.op)
        chosen = self.step.after if own == LINEAR else own
        return abi.activation(chosen.function, chosen.slope)

    def result(self, order: Order) -> View:
        return self.placement.place(self.step.output, order)

    def result_in_rows(self, order: Order) -> View:
        return self.placement.place(self.step.output, order, lambda view: pitch(view, order))

    def temporary(self, like: View) -> View:
        return self.code.new(self.shape, order=self.order_like(like))

    def order_like(self, *operands: View) -> Order:
        """The layout of the largest, unless its contiguous axis is too short to fill vectors."""
        whole = [view.expand(self.shape) for view in operands]
        lead = max(whole, key=lambda view: prod(view.shape[axis] for axis in view.spread))
        if (runs := simplified([lead])[0].shape) and runs[-1] < SHORT <= max(self.shape):
            longest = max(lead.order, key=self.shape.__getitem__)
            return (*(axis for axis in lead.order if axis != longest), longest)
        return lead.order

    def compute(
        self,
        left: View,
        function: Function = Function.COPY,
        right: View | None = None,
        addend: View | None = None,
    ) -> View | None:
        """The step's result, as `Assembler.compute` and with the step's activation."""
        if (activation := self.activation) is None:
            return None
        out = self.result(self.order_like(*filter(None, (left, right, addend))))
        return self.code.compute(out, left, function, right, addend, activation)
