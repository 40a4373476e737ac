"""What a device can multiply, as plain data, so that planning needs no device."""

from dataclasses import dataclass

import torch

from halfstep.errors import HalfstepError
from halfstep.precision import cards


@dataclass(frozen=True)
class Capabilities:
    card: cards.Card | None = None
    """None: a CPU."""
    cpu_formats: frozenset[str] = frozenset()
    """The 16-bit floats that the CPU has instructions to multiply."""

    def __str__(self) -> str:
        return str(self.card or "CPU")

    def lacks(self, math: str) -> str | None:
        """Why the device does not multiply in this float format. None if it does."""
        if self.card is not None:
            return cards.lacks(self.card, math)
        if math == "fp32" or math in self.cpu_formats:
            return None
        return f"this CPU has no {math.upper()} arithmetic"


def capabilities_of(device: torch.device) -> Capabilities:
    if device.type == "cuda":
        return Capabilities(card=cards.card_of(device))
    if device.type != "cpu":
        raise HalfstepError(f"the model is on {device}. Move it to a CPU or a CUDA device first.")
    # PyTorch accepts 16-bit floats on any CPU, and without these units converts them one by one.
    units = {"bf16": "_is_avx512_bf16_supported", "fp16": "_is_amx_fp16_supported"}
    present = (name for name, query in units.items() if getattr(torch.cpu, query, bool)())
    return Capabilities(cpu_formats=frozenset(present))
