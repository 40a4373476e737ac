"""How a model's images are prepared and how it is trained, whatever file said so."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """How an image becomes an input of the graph's size: RGB or grey, divided by 255."""

    fit: Literal["stretch", "letterbox", "crop"] = "stretch"
    """`crop` scales the short side to fit and keeps the centre."""


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Random changes to training images. The defaults change nothing."""

    flip: bool = False
    hue: float = 0.0
    saturation: float = 1.0
    exposure: float = 1.0
    blur: int = 0
    noise: float = 0.0
    """Standard deviation, in 8-bit levels."""
    mosaic: bool = False
    mosaic_bound: bool = False
    mixup: bool = False

    # Detectors
    jitter: float = 0.0
    resize: float = 1.0
    max_boxes: int = 200
    multi_scale: float = 1.0
    """The input size is redrawn every ten iterations, up to this factor either way."""
    size_step: int = 32

    # Classifiers
    crop_range: tuple[int, int] | None = None
    """The short side is scaled into this range before a random crop."""
    angle: float = 0.0
    aspect: float = 1.0
    cutmix: bool = False
    label_smoothing: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The learning rate as a function of the update's number."""

    rate: float = 0.001
    policy: Literal["constant", "steps", "step", "exp", "sigmoid", "poly", "random", "sgdr"] = (
        "constant"
    )
    burn_in: int = 0
    power: float = 4.0
    steps: tuple[int, ...] = ()
    scales: tuple[float, ...] = ()
    step: int = 1
    scale: float = 1.0
    gamma: float = 1.0
    min_rate: float = 1e-5
    cycle: int | None = None
    """The first `sgdr` cycle. None: the whole run."""
    cycle_growth: int = 2


@dataclass(frozen=True, kw_only=True)
class Update:
    """The update rule."""

    rule: Literal["sgd", "adam"] = "sgd"
    momentum: float = 0.9
    decay: float = 0.0001
    decay_all: bool = False
    """Whether biases and batch-norm parameters decay too."""
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-6


@dataclass(frozen=True, kw_only=True)
class Initialization:
    """Fresh weights are uniform within ±√(gain / the inputs of one output)."""

    gain: float = 2.0
    random_bias: bool = False
    """Whether biases are drawn like weights. Otherwise they start at zero."""


@dataclass(frozen=True, kw_only=True)
class LayerTraining:
    """How one layer departs from the recipe."""

    rate_factor: float = 1.0
    frozen: bool = False
    """No update, and batch norm uses its running statistics."""
    first_update: int | None = 1
    """The first update that changes it. None: never, though running statistics move."""
    blocks_gradient_until: int | None = 0
    """Up to this update neither it nor its inputs get a gradient through it. None: for ever."""
    clip: float | None = None
    """Weights are clamped to ±clip after each update."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    batch: int = 1
    """Images in one update."""
    subdivisions: int = 1
    """The passes that share the batch. Batch norm sees one pass."""
    iterations: int = 0
    """Updates in a run. 0: the file does not say."""
    initialization: Initialization = Initialization()
    update: Update = Update()
    schedule: Schedule = Schedule()
    augmentation: Augmentation = Augmentation()
    ema: float = 0.0
    """The decay of the weights' moving average. 0: none."""
    layers: Mapping[str, LayerTraining] = field(default_factory=dict)
