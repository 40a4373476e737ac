"""The detector's and the classifier's layers, on top of a backbone."""

from dataclasses import replace

from halfstep.data.samples import Size
from halfstep.ir.graph import Graph, Node, Op
from halfstep.ir.heads import AnchorFree
from halfstep.ir.ops import Activation, Add, Conv, GlobalPool, Linear, Softmax, Upsample
from halfstep.presets.backbones import INPUT, NORM, STRIDES, Backbone

_WIDTH = 96
_LATERAL = Conv(_WIDTH, bias=False, norm=NORM)
_MIX = Conv(_WIDTH, (3, 3), padding=(1, 1), bias=False, norm=NORM, activation=Activation("relu"))


def detector(backbone: Backbone, classes: int, size: Size) -> Graph:
    """A feature pyramid (Lin et al., 2017), with an anchor-free head at each of its levels."""
    nodes = list(backbone.nodes)

    def add(name: str, op: Op, *inputs: str) -> str:
        nodes.append(Node(name, op, inputs))
        return name

    pyramid: dict[int, str] = {}
    for stride, level in zip(STRIDES[::-1], backbone.levels[::-1], strict=True):
        x = add(f"lateral{stride}", _LATERAL, level)
        if coarser := pyramid.get(2 * stride):
            x = add(f"merge{stride}", Add(), x, add(f"upsample{stride}", Upsample(), coarser))
        pyramid[stride] = add(f"pyramid{stride}", _MIX, x)
    outputs = []
    for stride in STRIDES:
        x = add(f"tower{stride}", _MIX, pyramid[stride])
        outputs.append(add(f"predict{stride}", Conv(4 + classes), x))
        add(f"head{stride}", AnchorFree(classes=classes), outputs[-1])
    graph = Graph({INPUT: (3, *size)}, tuple(nodes), tuple(outputs))
    return replace(graph, nodes=graph.needed_for(f"head{stride}" for stride in STRIDES))


def classifier(backbone: Backbone, classes: int, size: Size) -> Graph:
    head = (
        Node("pool", GlobalPool(), (backbone.top,)),
        Node("logits", Linear(classes), ("pool",)),
        Node("softmax", Softmax(), ("logits",)),
    )
    return Graph({INPUT: (3, *size)}, backbone.nodes + head, ("softmax",))
