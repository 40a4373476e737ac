"""A net's layers as its text lists them: in today's form, and chosen by phase, level and stage."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import zip_longest

from halfstep.errors import HalfstepError
from halfstep.formats.caffe import schema
from halfstep.formats.caffe.schema import Message
from halfstep.formats.caffe.text import Text

_V1_TYPES = {
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    **{name.upper(): name for name in ("ReLU", "TanH", "AbsVal", "ArgMax", "LRN", "MVN", "BNLL")},
    "IM2COL": "Im2col",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
}
_V1_PARAMS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}


@dataclass(frozen=True)
class State:
    phase: str = "TEST"
    level: int = 0
    stages: frozenset[str] = frozenset()

    def merged(self, state: Message) -> "State":
        """With what a `state` block sets in place of its own. Stages add up."""
        return State(
            schema.word(state, "phase") if state.HasField("phase") else self.phase,
            schema.given(state, "level", self.level),
            self.stages.union(state.stage),
        )

    def meets(self, rule: Message) -> bool:
        return (
            (not rule.HasField("phase") or schema.word(rule, "phase") == self.phase)
            and schema.given(rule, "min_level", self.level) <= self.level
            and schema.given(rule, "max_level", self.level) >= self.level
            and self.stages.issuperset(rule.stage)
            and self.stages.isdisjoint(rule.not_stage)
        )


def layers_of(net: Text, state: State | None = None) -> list[Text]:
    """The layers that take part in `state`, or all of them."""
    spec = net.message
    if spec.layer and spec.layers:
        net.fail("the net has both `layer` and the old `layers` blocks. Use one kind.", "layers")
    layers = [net.inside("layer", index) for index in range(len(spec.layer))]
    layers += [_upgraded(net.inside("layers", index)) for index in range(len(spec.layers))]
    chosen = [layer for layer in layers if state is None or _takes_part(layer, state)]
    return [_input_layer(net), *chosen] if spec.input else chosen


def check_supported(
    layers: list[Text], supported: Collection[str], others: Iterable[Text] = ()
) -> None:
    """Lists every layer that cannot be built, so that nobody finds them out one by one.

    `others` are not needed now, and are listed only if one of `layers` is.
    """
    if all(layer.message.type in supported for layer in layers):
        return
    missing: dict[str, list[Text]] = {}
    for layer in (*layers, *others):
        if layer.message.type not in supported:
            missing.setdefault(layer.message.type, []).append(layer)
    lines = []
    for kind, found in missing.items():
        close = get_close_matches(kind, supported, n=1, cutoff=0.85)
        close = [each for each in supported if each.lower() == kind.lower()] or close
        names = ", ".join(dict.fromkeys(layer.message.name for layer in found))
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        lines.append(f"  {found[0].place('type')}: type {kind!r}{hint} in {names}")
    raise HalfstepError(
        "\n".join(
            [
                f"{layers[0].path}: Halfstep does not have these layers:",
                *lines,
                f"Remove or replace them. It has {', '.join(sorted(supported))}.",
            ]
        )
    )


def _takes_part(layer: Text, state: State) -> bool:
    spec = layer.message
    if spec.include and spec.exclude:
        layer.fail(f"layer {spec.name}: it has both include and exclude. Keep one.", "exclude")
    if spec.include:
        return any(map(state.meets, spec.include))
    return not any(map(state.meets, spec.exclude))


def _upgraded(layer: Text) -> Text:
    old, new = layer.message, schema.new("Layer")
    for field, value in old.ListFields():
        if field.name == "name":
            new.name = value
        elif field.name != "type" and field.name not in _V1_PARAMS:
            getattr(new, field.name).MergeFrom(value)
    kind = schema.word(old, "type")
    new.type = _V1_TYPES.get(kind) or kind.title().replace("_", "")
    for values in zip_longest(*(getattr(old, name) for name in _V1_PARAMS)):
        new.param.add(**dict(zip(_V1_PARAMS.values(), values, strict=True)))
    return replace(layer, message=new)


def _input_layer(net: Text) -> Text:
    """What the net's own `input` lines stand for."""
    spec = net.message
    layer = schema.new("Layer", name="input", type="Input", top=spec.input)
    layer.input_param.shape.extend(spec.input_shape)
    for start in range(0, len(spec.input_dim), 4):
        layer.input_param.shape.add(dim=spec.input_dim[start : start + 4])
    if len(layer.input_param.shape) != len(spec.input) or len(spec.input_dim) % 4:
        net.fail("each `input` needs one `input_shape` or four `input_dim`. Add them.", "input")
    return replace(net, message=layer, address=(*net.address, "input", 0))
