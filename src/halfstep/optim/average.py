"""An exponential moving average of a model's weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


class MovingAverage:
    """Kept in FP32 whatever the weights are in: a 16-bit average would stop moving."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self._tensors = {key: _wide(value).clone() for key, value in _tensors_of(model).items()}

    @torch.no_grad()
    def update_parameters(self, model: nn.Module) -> None:
        averages, latest = [], []
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for key, value in _tensors_of(model).items():
            # Other buffers are counters, tables and masks, whose infinities would average to NaN.
            if key in parameters or key.endswith(("running_mean", "running_var")):
                averages.append(self._tensors[key])
                latest.append(_wide(value))
            else:
                self._tensors[key] = _wide(value).clone()
        torch._foreach_lerp_(averages, latest, 1 - self.decay)

    def state_dict(self) -> dict[str, Tensor]:
        """Under the model's own keys, ready for `load_state_dict` of a copy of the model."""
        return dict(self._tensors)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for key, tensor in self._tensors.items():
            tensor.copy_(state[key])


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return {key: value for key, value in model.state_dict().items() if isinstance(value, Tensor)}


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x
