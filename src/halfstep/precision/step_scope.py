"""The modules that a step's closures call: its own model, and any others.

A generator's loss runs the discriminator too, whose buffers a replay must set back.
Finding such modules is slow, so it is done in the first step and in replays.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from halfstep.precision.examination import Findings
from halfstep.precision.plan import LayerPlan, Plan
from halfstep.precision.probe import Layers
from halfstep.precision.runtime import Runtime, runtime_around
from halfstep.precision.snapshot import Snapshot


class StepScope:
    """Their snapshot and plans. A second model's layers are named as in `Critic:conv1`."""

    snapshot: Snapshot
    """From the start of the step."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.runtimes = {"": runtime}
        """By the prefix of their layers' names."""
        self.modules = [runtime.model]
        """The model, and the other modules that have weights or buffers."""
        self._plans: dict[Runtime, tuple[Plan, dict[str, Findings]]] = {}

    @property
    def scales_loss(self) -> bool:
        policy = self.runtime.plan.policy
        asked = policy.loss_scale != "auto" or policy.weight_type == "fp16"
        return asked or any(runtime.scales_loss for runtime in self.runtimes.values())

    @property
    def layers(self) -> Layers:
        return {
            prefix + name: layer
            for prefix, runtime in self.runtimes.items()
            for name, layer in runtime.layers.items()
        }

    @property
    def promotable(self) -> dict[str, LayerPlan]:
        """The layers of the plans that use 16 bits somewhere."""
        return {
            prefix + layer.name: layer
            for prefix, runtime in self.runtimes.items()
            for layer in runtime.plan.layers
            if runtime.mixed
        }

    def promote(self, name: str, reason: str) -> None:
        prefix = max(filter(name.startswith, self.runtimes), key=len)
        runtime = self.runtimes[prefix]
        runtime.use(runtime.plan.promoting([name.removeprefix(prefix)], reason))

    @contextmanager
    def in_fp32(self) -> Iterator[None]:
        with ExitStack() as stack:
            for runtime in self.runtimes.values():
                stack.enter_context(runtime.trying(runtime.in_fp32()))
            yield

    def take_snapshot(self) -> Snapshot:
        return Snapshot([*self.runtime.model.modules(), *self.modules[1:]], self.runtime.device)

    def mark_plans(self) -> None:
        self._plans = {runtime: _marked(runtime) for runtime in self.runtimes.values()}

    def restore_plans(self) -> None:
        for runtime, (plan, findings) in self._plans.items():
            runtime.go_back_to(plan)
            runtime.findings = findings

    @contextmanager
    def discovering(self) -> Iterator[None]:
        """Adds each module that this thread calls, before it runs."""
        known, thread = {*self.runtime.model.modules()}, threading.get_ident()

        def notice(module: nn.Module, _: object) -> None:
            if module in known or threading.get_ident() != thread:
                return
            pending = [module]
            while pending:
                if (each := pending.pop()) in known:
                    continue
                runtime = runtime_around(each)
                if runtime is not None and runtime not in self.runtimes.values():
                    self._add_plan(runtime)
                    pending.append(runtime.model)
                known.add(each)
                self._add(each)
                pending += each.children()

        with register_module_forward_pre_hook(notice), warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are")
            yield

    def _add_plan(self, runtime: Runtime) -> None:
        kind = type(runtime.model).__name__
        prefix = f"{kind}:" if f"{kind}:" not in self.runtimes else f"{kind}{len(self.runtimes)}:"
        self.runtimes[prefix], self._plans[runtime] = runtime, _marked(runtime)

    def _add(self, module: nn.Module) -> None:
        held = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        # A lazy module has nothing to copy yet. The next replay adds it.
        if held and module not in self.modules and not any(map(nn.parameter.is_lazy, held)):
            self.modules.append(module)
            self.snapshot.include([module])


def _marked(runtime: Runtime) -> tuple[Plan, dict[str, Findings]]:
    return runtime.plan, {name: copy(each) for name, each in runtime.findings.items()}
