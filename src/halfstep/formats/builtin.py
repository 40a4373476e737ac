"""Two small classifiers for 28x28 grey images, which need no file."""

from halfstep.formats.model import Definition
from halfstep.ir.graph import Graph, Node, Op, Shape
from halfstep.ir.ops import Activation, Conv, Linear, Pool, Softmax
from halfstep.recipe import Initialization, Recipe, Schedule, Update

_RELU = Activation("relu")
_HALVE = Pool("max", kernel=(2, 2), stride=(2, 2))

_RECIPE = Recipe(
    batch=64,
    initialization=Initialization(gain=1.0, random_bias=True),  # PyTorch's default
    update=Update(momentum=0.9, decay=1e-5, decay_all=True),
    schedule=Schedule(rate=0.005),
)


def sequential(shape: Shape, *layers: Op) -> Graph:
    names = ["input", *map(str, range(len(layers)))]
    nodes = tuple(Node(names[index + 1], op, (names[index],)) for index, op in enumerate(layers))
    return Graph({"input": shape}, nodes, (names[-1],))


def _classifier(*body: Op) -> Definition:
    return Definition(sequential((1, 28, 28), *body, Linear(10), Softmax()), recipe=_RECIPE)


BUILTIN = {
    "mlp": _classifier(Linear(100, activation=_RELU)),
    "cnn": _classifier(
        Conv(20, (5, 5), activation=_RELU),
        _HALVE,
        Conv(50, (5, 5), activation=_RELU),
        _HALVE,
        Linear(500, activation=_RELU),
    ),
}
