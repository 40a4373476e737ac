"""Which algorithm a convolution gets, and whether it beats FP32.

In training both are rules of the shapes alone. Timing them on the spot would let a busy machine
change a plan, and with it the result of a seeded run.
"""

from functools import lru_cache
from math import ceil, prod

from halfstep.kernels.geometry import Geometry
from halfstep.kernels.native.abi import Algorithm

InputShape = tuple[int, ...]
"""(batch, channels, height, width)"""

NAMES = {
    Algorithm.DIRECT: "int16 direct",
    Algorithm.WINOGRAD_2: "int16 Winograd 2x2",
    Algorithm.WINOGRAD_4: "int16 Winograd 4x4",
    Algorithm.NARROW: "native fp32 narrow",
    Algorithm.DEPTHWISE: "native fp32 depthwise",
}

# What one transformed weight costs, in products: to fetch it from memory, and to make it first.
_FETCH_COST = 24
_PACK_COST = 70
_MANY_WEIGHTS, _PACK_COST_OF_MANY = 512 * 512, 160
"""From so many channels x filters on, the transformed weights leave the caches."""
# Both take the same time for ResNet's first layer, which has 9,408 weights.
_MOST_NARROW_WEIGHTS = 8000


def _is_depthwise(g: Geometry) -> bool:
    return g.groups == g.channels == g.filters > 1


def _has_small_groups(g: Geometry) -> bool:
    """For 3x3, the depthwise kernel takes groups that would leave most of an int16 panel empty."""
    usual = g.kernel == (3, 3) and g.stride in ((1, 1), (2, 2)) and g.dilation == (1, 1)
    return (
        usual and g.groups > 1 and g.channels == g.filters and g.channels // g.groups in (2, 4, 8)
    )


def _costs(g: Geometry, shape: InputShape, weight_cost: int) -> dict[Algorithm, int]:
    """Of each integer algorithm, cheapest first, in products for one channel and one filter."""
    if (g.kernel, g.stride, g.dilation) != ((3, 3), (1, 1), (1, 1)):
        return {Algorithm.DIRECT: 1}
    height, width = g.output_size(*shape[2:])
    costs = {
        algorithm: positions * (shape[0] * ceil(height / side) * ceil(width / side) + weight_cost)
        for algorithm, side, positions in (
            (Algorithm.DIRECT, 1, 9),
            (Algorithm.WINOGRAD_2, 2, 16),
            (Algorithm.WINOGRAD_4, 4, 36),
        )
    }
    return dict(sorted(costs.items(), key=lambda item: item[1]))


def _strided_costs(g: Geometry, shape: InputShape) -> dict[Algorithm, float]:
    """As `_costs`, for 3x3 with a stride of 2 and packed weights.

    Winograd saves under half of the products here, so its transforms count: as measured, they add
    the cost of 16 channels, and the large tiles of 4x4 overflow the caches.
    """
    height, width = g.output_size(*shape[2:])
    transforms = 16 * g.groups / g.channels
    costs = {
        algorithm: positions * shape[0] * ceil(height / side) * ceil(width / side) * overhead
        + weights * _FETCH_COST
        for algorithm, side, positions, weights, overhead in (
            (Algorithm.DIRECT, 1, 9, 9, 1),
            (Algorithm.WINOGRAD_2, 2, 25, 16, 1.1 + transforms),
            (Algorithm.WINOGRAD_4, 4, 81, 36, 1.35 + transforms),
        )
    }
    return dict(sorted(costs.items(), key=lambda item: item[1]))


def _by_cost(g: Geometry, shape: InputShape, weight_cost: int) -> Algorithm:
    return next(iter(_costs(g, shape, weight_cost)))


def _when_packed_anew(g: Geometry, shape: InputShape) -> Algorithm:
    many = g.channels * g.filters // g.groups >= _MANY_WEIGHTS
    return _by_cost(g, shape, _PACK_COST_OF_MANY if many else _PACK_COST)


def is_pointwise(g: Geometry) -> bool:
    return g == Geometry(g.channels, g.filters)


def _is_thin(g: Geometry, limit: int) -> bool:
    """Whether scaling the input and the sums would cost more than the products themselves."""
    return is_pointwise(g) and min(g.channels, g.filters) <= limit and g.channels <= 512


def _is_first_layer(g: Geometry) -> bool:
    return g.channels <= 4 and g.groups == 1 and g.dilation == (1, 1)


def _float_algorithm(g: Geometry) -> Algorithm | None:
    if _is_depthwise(g):
        return Algorithm.DEPTHWISE
    short = _is_first_layer(g) and g.channels * prod(g.kernel) <= 100
    return Algorithm.NARROW if short or _is_thin(g, 8) else None


def centres_bottleneck(g: Geometry) -> bool:
    window = (
        g.kernel in ((3, 3), (5, 5), (7, 7))
        and g.stride in ((1, 1), (2, 2))
        and g.dilation == (1, 1)
    )
    return (_is_depthwise(g) and window) or _has_small_groups(g)


def expands_bottleneck(g: Geometry) -> bool:
    """Threads repeat a few lines of it, which in a deeper layer costs more than storing them."""
    return is_pointwise(g) and g.channels <= 256


def narrow_in_bottleneck(g: Geometry) -> bool:
    """Whether keeping the wide side in the cache, in FP32, saves more than int16 products would.

    As measured, the two take the same time for 24 x 136 channels.
    """
    return _is_thin(g, 32) and g.channels * g.filters <= 24 * 136


def contenders(g: Geometry, shape: InputShape) -> list[Algorithm]:
    """For weights that are packed once: the algorithms worth timing, the likeliest first."""
    if algorithm := _float_algorithm(g):
        return [algorithm]
    if _has_small_groups(g):
        return [Algorithm.DEPTHWISE]
    # The narrow kernel also reads an image as it comes, which a direct one needs copied.
    if _is_first_layer(g) and g.channels * prod(g.kernel) * g.filters <= _MOST_NARROW_WEIGHTS:
        return [Algorithm.NARROW]
    if _is_thin(g, 32):
        return [Algorithm.DIRECT, Algorithm.NARROW]
    # The estimates for a stride of 2 take more into account, so fewer come into question.
    strided = (g.kernel, g.stride, g.dilation) == ((3, 3), (2, 2), (1, 1))
    costs = _strided_costs(g, shape) if strided else _costs(g, shape, _FETCH_COST)
    limit = (1.15 if strided else 1.35) * min(costs.values())
    return [each for each, cost in costs.items() if cost < limit]


@lru_cache(maxsize=4096)
def forward(g: Geometry, shape: InputShape) -> Algorithm:
    return _float_algorithm(g) or _when_packed_anew(g, shape)


@lru_cache(maxsize=4096)
def input_grad(g: Geometry, shape: InputShape) -> Algorithm:
    if is_pointwise(g):
        return forward(Geometry(g.filters, g.channels), shape)
    return Algorithm.DEPTHWISE if _is_depthwise(g) else _when_packed_anew(g, shape)


@lru_cache(maxsize=4096)
def weight_grad(g: Geometry, shape: InputShape) -> Algorithm:
    if algorithm := _float_algorithm(g):
        return algorithm
    # A transform works on whole vectors of channels, which a few channels would leave empty.
    return Algorithm.DIRECT if g.channels // g.groups < 8 else _by_cost(g, shape, 8)


def kernel_name(g: Geometry, shape: InputShape) -> str:
    """What the forward product runs on."""
    return NAMES[forward(g, tuple(shape))]


def float_kernel_name(g: Geometry) -> str:
    """Empty unless the forward product is in FP32 for every input."""
    return NAMES[algorithm] if (algorithm := _float_algorithm(g)) else ""


def slower_in_a_program(g: Geometry) -> str | None:
    """Why PyTorch's FP32 kernel would win even where a native call costs no Python, or None."""
    narrow = g.groups > 1 and min(g.channels, g.filters) // g.groups < 16
    return "its groups are too narrow to fill a vector" if narrow and not _is_depthwise(g) else None


def slower_than_fp32(g: Geometry, input_shape: InputShape, training: bool) -> str | None:
    """Why PyTorch's FP32 kernel would beat a call of `conv2d`, or None."""
    if reason := slower_in_a_program(g):
        return reason
    channels = g.channels // g.groups
    pixels = input_shape[0] * prod(g.output_size(*input_shape[2:]))
    # A wide linear layer gains sooner: its FP32 products are BLAS calls, not oneDNN's.
    wide = training and prod(input_shape[2:]) == 1 and channels * g.filters >= 250_000
    if pixels < (64 if wide else 128):
        return "so few pixels do not repay scaling the weights"
    if pixels * channels * g.filters * prod(g.kernel) < 100_000:
        return "it is too small to repay a native call"
    return None
