"""Settings for a model's preprocessing, augmentation, initialization, optimiser and data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Fit = Literal["stretch", "letterbox", "crop", "cover", "none"]
"""`crop` scales the short side to the target's long one, and `cover` until the target is filled.
`none` scales only an image that is too small."""

Interpolation = Literal["linear", "area", "nearest", "cubic", "lanczos"]
Distribution = Literal[
    "constant", "uniform", "gaussian", "xavier", "msra", "positive_unitball", "bilinear"
]
Fan = Literal["in", "out", "mean"]
RatePolicy = Literal[
    "constant", "steps", "step", "exp", "sigmoid", "poly", "random", "sgdr", "inv", "plateau"
]
"""`plateau` is `steps` in which each step counts the updates since the loss last improved."""


@dataclass(frozen=True)
class MeanImage:
    shape: tuple[int, int, int]
    """Height, width and channels."""
    values: str = field(repr=False)
    """Little-endian FP32 in base64, so that a model file carries it."""


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """How an image becomes an input: it is resized, centred, and turned into (x - mean) · scale."""

    fit: Fit = "stretch"
    canvas: tuple[int, int] | None = None
    """The height and width to fit to, if the input is a window on something larger."""
    interpolation: Interpolation | None = None
    """OpenCV's, in 8 bits. None: Darknet's, which aligns the corners and does not round."""
    padding: tuple[float, ...] | Literal["mirror", "repeat"] = (127.5,)
    """What surrounds a letterboxed image. Levels are given as for `mean`."""
    order: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, ...] = ()
    """In 8-bit levels: one for all channels, or one for each in the network's order."""
    mean_image: MeanImage | None = None
    """In place of `mean`. It is cropped with the image."""
    scale: float = 1 / 255
    bit_depth: int | None = field(default=None, compare=False)
    """The bits in use in a 16-bit file, of which the top 8 are kept. None: as the files show.
    It only decodes, so settings that differ in it treat the same pixels alike."""

    def __post_init__(self) -> None:
        if self.bit_depth not in (None, *range(8, 17)):
            raise ValueError(f"the bit depth is {self.bit_depth!r}. Give one from 8 to 16")


@dataclass(frozen=True, kw_only=True)
class Change:
    """With some probability, an amount drawn evenly from a range."""

    probability: float = 0.0
    low: float = 0.0
    high: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """SSD's batch sampler: it accepts a crop whose `measure` with any object is within `bounds`."""

    scale: tuple[float, float] = (1.0, 1.0)
    aspect: tuple[float, float] = (1.0, 1.0)
    measure: Literal["iou", "window", "object"] | None = None
    """The intersection over the union, over the window or over the object. None: accept all."""
    bounds: tuple[float, float] = (0.0, 1.0)
    trials: int = 100
    wanted: int = 100


@dataclass(frozen=True, kw_only=True)
class SsdAugmentation:
    """Caffe's and SSD's augmentation: colour distortion, expansion, random crop and resize."""

    brightness: Change = Change()
    """Added, in 8-bit levels."""
    contrast: Change = Change()
    saturation: Change = Change()
    hue: Change = Change()
    """Added, in steps of 2°."""
    shuffle_channels: float = 0.0
    expansion: Change = Change()
    """How many times wider and higher than the image its surround is."""
    samplers: tuple[Sampler, ...] = ()
    keep: Literal["visible", "centre"] | float = "visible"
    """The objects that survive a cut. A number: those of which more than that share is left."""
    difficult: bool = True
    """Whether objects marked difficult are trained on."""

    fit: Fit = "none"
    canvas: tuple[int, int] | None = None
    interpolations: tuple[Interpolation, ...] = ("linear",)
    short_side: tuple[int, int] | None = None
    """In place of `fit`, the short side is scaled into this range."""
    elongation: tuple[float, float] | None = None
    """The range of the long side over the short one."""
    stretch: tuple[tuple[float, float], tuple[float, float]] | None = None
    """The ranges of a further factor for the height and for the width."""
    enlarge: bool = True
    """Whether the last three may make a side longer than it was."""


@dataclass(frozen=True, kw_only=True)
class Zoom:
    """The presets' geometry: the image as it is fitted to the input, then scaled and moved."""

    scale: tuple[float, float] = (1.0, 1.0)
    aspect: float = 1.0
    """The aspect ratio changes by up to this factor either way."""
    shift: float = 0.0
    """How far it may move beyond the room that it has, as a share of its side."""
    mosaic: float = 0.0
    """The share of a detector's inputs that are made of four images."""
    mosaic_until: float = 1.0
    """The share of the run after which none is."""

    def __post_init__(self) -> None:
        if (
            not all(1 / 16 <= x <= 16 for x in (*self.scale, self.aspect))
            or not 0 <= self.shift < 1
        ):
            raise ValueError(f"{self} is out of range")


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
    windowing: SsdAugmentation | None = None
    """In place of all the others but `flip` and `label_smoothing`."""
    zoom: Zoom | None = None
    """In place of all the others but `flip`, `label_smoothing` and the three for colour."""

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
class Filler:
    """The initializer of one tensor: Caffe's filler."""

    distribution: Distribution = "constant"
    value: float = 0.0
    bounds: tuple[float, float] = (0.0, 1.0)
    mean: float = 0.0
    std: float = 1.0
    sparse: int | None = None
    """Of the `gaussian` values along the first axis, about this many are not zero."""
    fan: Fan = "in"
    """The count that scales `xavier` and `msra`."""


@dataclass(frozen=True, kw_only=True)
class Initialization:
    """Fresh weights are uniform within ±√(gain / the inputs of one output)."""

    gain: float = 2.0
    random_bias: bool = False
    """Whether biases are drawn like weights. Otherwise they start at zero."""
    fillers: Mapping[str, Filler] = field(default_factory=dict)
    """For the tensors that start in another way."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The learning rate as a function of the update's number."""

    rate: float = 0.001
    policy: RatePolicy = "constant"
    counts_from: int = 1
    """The number that the formulas give the first update."""
    burn_in: int = 0
    burn_in_from: float = 0.0
    burn_in_power: float | None = None
    """None: `power`."""
    floor: float = 0.0
    """No rate is lower, and `poly` ends here."""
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
    smoothing: int = 1
    """The updates over which the loss is averaged for `plateau`."""


@dataclass(frozen=True, kw_only=True)
class Update:
    """Darknet's optimiser settings, or AdamW's."""

    rule: Literal["sgd", "adam", "adamw"] = "sgd"
    momentum: float = 0.9
    decay: float = 0.0001
    decay_all: bool = False
    """Whether biases and batch-norm parameters decay too."""
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-6


@dataclass(frozen=True, kw_only=True)
class Larc:
    """A rate for each tensor: (1 - momentum) · eta · ‖weight‖ / ‖gradient‖."""

    eta: float = 0.001
    clip: bool = False
    """Whether that caps the schedule's rate. Otherwise it multiplies it."""
    turbo: bool = False
    """Lowers it while the gradient keeps to the direction of the last updates."""


@dataclass(frozen=True, kw_only=True)
class Drift:
    """A polynomial schedule that takes the momentum or the weight decay to `end`."""

    end: float
    power: float = 1.0


Method = Literal["sgd", "nesterov", "adagrad", "rmsprop", "adadelta", "adam"]


@dataclass(frozen=True, kw_only=True)
class Solver:
    """Caffe's optimiser settings. Its momentum buffer holds past steps, learning rate included."""

    method: Method = "sgd"
    momentum: float = 0.0
    """For `adadelta`, the decay of both averages."""
    square_decay: float = 0.999
    """The decay of the mean squared gradient, for `adam` and `rmsprop`."""
    delta: float = 1e-8
    decay: float = 0.0
    regularization: Literal["l2", "l1", "decoupled"] = "l2"
    clip_norm: float | None = None
    """The limit for the norm of the whole gradient, averaged over the passes."""
    larc: Larc | None = None
    momentum_drift: Drift | None = None
    momentum_cap: float | None = None
    """If given, the momentum is (1 - √rate / 2)², up to this."""
    decay_drift: Drift | None = None


@dataclass(frozen=True, kw_only=True)
class LayerTraining:
    """One layer's overrides: learning-rate factor, freezing and weight clipping."""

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
class Feed:
    """The data source of a Caffe data layer."""

    kind: Literal["lmdb", "list"]
    source: str
    """As written. Like the other paths, it is looked for from the working folder and `folder`."""
    folder: str = "."
    root: str = ""
    """Put before each path of a list."""
    label_map: str | None = None
    background: int = 0
    """The label that no box has. Those above it count from one less."""
    agnostic: bool = False
    """Whether every box counts as one of the first class."""
    batch: int = 1
    shuffle: bool = False
    unscaled: bool = False
    """Whether the input is cut from its images as they are stored, whatever their size."""
    unread: tuple[str, ...] = ()
    """Further layers that feed the model at the same time. Without them it is incomplete."""


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The mAP settings of Caffe's DetectionEvaluate layer. `overlap` is the IoU threshold."""

    overlap: float = 0.5
    curve: Literal["11point", "envelope", "raw"] = "raw"
    """AP is the mean of the best precisions at 11 recalls, their area, or the curve's own area."""
    difficult: bool = True
    """Whether objects marked difficult count like any other."""
    in_pixels: bool = False
    """Whether boxes are clipped to the image and include their last row and column of pixels."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    batch: int = 1
    """Images in one update."""
    subdivisions: int = 1
    """The passes that share the batch. Batch norm sees one pass."""
    iterations: int = 0
    """Updates in a run. 0: the file does not say."""
    initialization: Initialization = field(default_factory=Initialization)
    update: Update = field(default_factory=Update)
    schedule: Schedule = field(default_factory=Schedule)
    augmentation: Augmentation = field(default_factory=Augmentation)
    training_feed: Feed | None = None
    test_feed: Feed | None = None
    evaluation: Evaluation | None = None
    ema: float = 0.0
    """The decay of the weights' moving average. 0: none."""
    average: float = 0.0
    """In place of `ema`: an average that looks back this share of the run, and is its result."""
    layers: Mapping[str, LayerTraining] = field(default_factory=dict)
    solver: Solver | None = None
    """In place of `update`."""
    multipliers: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """A tensor's factors for the solver's rate and decay, where they are not both 1."""
    losses: Mapping[str, float] = field(default_factory=dict)
    """The weight of each node whose sum is part of the loss, if the graph spells that out."""
