"""Writing a `Definition` as a `.cfg`.

The text is read back before it is written, so the reader alone decides what a `.cfg` can say.
"""

from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from halfstep.errors import HalfstepError, place, warn
from halfstep.files import StrPath, write_atomically
from halfstep.formats.darknet import training
from halfstep.formats.darknet.cfg import parse_cfg
from halfstep.formats.darknet.heads import GREEDY_NMS_BETA
from halfstep.formats.darknet.layers import ACTIVATIONS, INPUT
from halfstep.formats.darknet.sections import key_of
from halfstep.formats.model import Definition
from halfstep.ir import maps, ops
from halfstep.ir.graph import Node, Op, Shape
from halfstep.ir.heads import GaussianYolo, Grid, Head, Region, Yolo, heads_of
from halfstep.recipe import Augmentation, LayerTraining, Recipe

Keys = dict[str, Any]
"""A section's values. Those that are None are left out."""

_ACTIVATION_NAMES = {activation: name for name, activation in reversed(ACTIVATIONS.items())}


def write_cfg(path: StrPath, definition: Definition) -> None:
    shapes = list(definition.graph.inputs.values())
    if [len(shape) for shape in shapes] != [3]:
        raise HalfstepError(
            f"{path}: a .cfg describes one input of channels, height and width, and this model "
            f"takes {', '.join(map(ops.describe, shapes))}. Save it as .safetensors."
        )
    text = cfg_text(definition)
    written = parse_cfg(text, place(path))[0].definition
    numbers = _numbers(definition)
    for node, read_back in zip(definition.graph.nodes, written.graph.nodes, strict=True):
        inputs = tuple(numbers[name] for name in node.inputs)
        if read_back != Node(numbers[node.name], node.op, inputs, numbers.get(node.shares or "")):
            raise HalfstepError(
                f"{path}: a .cfg cannot describe layer {node.name} ({node.op}). Save the model "
                "as .safetensors."
            )
    write_atomically(path, text)
    layers = {numbers[name]: each for name, each in definition.recipe.layers.items()}
    lost = _differences(replace(definition.recipe, layers=layers), written.recipe)
    if lost := lost + _differences(definition.preprocessing, written.preprocessing):
        warn(
            f"{path}: Darknet has no keys for these settings, and uses its own: {', '.join(lost)}."
        )


def _differences(ours: Any, theirs: Any) -> list[str]:
    names = []
    for field in fields(ours):
        value, other = getattr(ours, field.name), getattr(theirs, field.name)
        if is_dataclass(value):
            names += [f"{field.name}.{name}" for name in _differences(value, other)]
        elif value != other:
            names.append(field.name)
    return names


def _numbers(definition: Definition) -> dict[str, str]:
    """The name that each input and node has once it is read back."""
    graph = definition.graph
    numbers = {node.name: str(index) for index, node in enumerate(graph.nodes)}
    return dict.fromkeys(graph.inputs, INPUT) | numbers


def cfg_text(definition: Definition) -> str:
    graph, recipe = definition.graph, definition.recipe
    shapes, numbers = graph.shapes(), _numbers(definition)
    overrides = [recipe.layers.get(node.name, LayerTraining()) for node in graph.nodes]
    sections = [("net", _net(definition))]
    for index, node in enumerate(graph.nodes):
        sources = [int(numbers[name]) - index for name in node.inputs if name not in graph.inputs]
        name, keys = _layer(node.op, sources, [shapes[name] for name in node.inputs])
        if isinstance(node.op, Head):
            keys |= _head_augmentation(recipe.augmentation)
        keys["share_index"] = numbers[node.shares] if node.shares else None
        keys["flipped"] = node.name in definition.transposed or None
        sections.append((name, keys | _layer_training(overrides, index)))
    return "\n".join(
        f"[{name}]\n"
        + "".join(f"{key}={_text(value)}\n" for key, value in keys.items() if value is not None)
        for name, keys in sections
    )


def _text(value: Any) -> str:
    if isinstance(value, tuple | list):
        return ",".join(map(_text, value))
    return str(int(value) if isinstance(value, bool) else value).removesuffix(".0")


def _unless(value: Any, default: Any) -> Any:
    return None if value == default else value


def _net(definition: Definition) -> Keys:
    recipe = definition.recipe
    channels, height, width = next(iter(definition.graph.inputs.values()))
    keys = {
        "batch": recipe.batch,
        "subdivisions": recipe.subdivisions,
        "width": width,
        "height": height,
        "channels": channels,
        "letter_box": definition.preprocessing.fit == "letterbox" or None,
        "bit_depth": definition.preprocessing.bit_depth,
    }
    detector = bool(heads_of(definition.graph))
    return keys | _optimizer(recipe) | _augmentation(recipe.augmentation, detector, width)


def _changed(settings: Any, names: Iterable[str]) -> Keys:
    """The keys of those fields that differ from their defaults."""
    return {
        key_of(name): _unless(getattr(settings, name), getattr(type(settings), name, None))
        for name in names
    }


def _optimizer(recipe: Recipe) -> Keys:
    update, schedule = recipe.update, recipe.schedule
    return {
        **_changed(update, training.UPDATE),
        "adam": update.rule == "adam" or None,
        "B1": _unless(update.betas[0], 0.9),
        "B2": _unless(update.betas[1], 0.999),
        "ema_alpha": recipe.ema or None,
        "max_batches": recipe.iterations,
        **_changed(schedule, (*training.SCHEDULE, "step", "steps", "scales")),
        "sgdr_cycle": schedule.cycle,
        # What people look for is written even at its default.
        **{"learning_rate": schedule.rate, "policy": schedule.policy},
        **{"momentum": update.momentum, "decay": update.decay},
    }


def _augmentation(augmentation: Augmentation, detector: bool, width: int) -> Keys:
    keys = _changed(augmentation, (*training.AUGMENTATION, "mixup"))
    keys["flip"] = _unless(augmentation.flip, True)
    if detector:
        return keys | {"resize_step": _unless(augmentation.size_step, 32)}
    keys["min_crop"], keys["max_crop"] = augmentation.crop_range or (width, width)
    return keys | _changed(augmentation, training.FOR_CLASSIFIERS)


def _head_augmentation(augmentation: Augmentation) -> Keys:
    factor, shorthands = augmentation.multi_scale, {1.0: 0, training.DEFAULT_MULTI_SCALE: 1}
    keys = {"jitter": augmentation.jitter, "random": shorthands.get(factor, factor)}
    return keys | _changed(augmentation, training.IN_HEADS)


def _layer_training(layers: list[LayerTraining], index: int) -> Keys:
    """A key that reaches every earlier layer goes on the last layer that it covers."""
    own, following = (*layers, LayerTraining())[index : index + 2]
    stops = index > 0 and layers[index - 1].frozen and not own.frozen
    until = _unless(own.blocks_gradient_until, following.blocks_gradient_until)
    return {
        "learning_rate": _unless(own.rate_factor, 1),
        "stopbackward": 1 if stops else until or None,
        "onlyforward": (own.blocks_gradient_until is None and not (own.frozen or stops)) or None,
        "train_only_bn": (own.first_update is None and following.first_update is not None) or None,
        "dont_update": (own.first_update or 1) - 1 or None,
        "clip": own.clip,
    }


def _layer(op: Op, sources: list[int], shapes: list[Shape]) -> tuple[str, Keys]:
    """`sources` count backwards from the layer."""
    match op:
        case ops.Conv():
            return "convolutional", _convolutional(op)
        case maps.Antialiased():
            name, keys = _layer(replace(op.op, stride=op.stride), sources, shapes)
            return name, keys | {"antialiasing": 2 if op.taps == 2 else 1}
        case ops.Linear():
            keys = {"batch_normalize": bool(op.norm) or None, "output": op.features}
            return "connected", keys | _activation(op.activation)
        case maps.Local():
            keys = {"filters": op.filters, "size": op.kernel[0], "stride": op.stride[0]}
            return "local", keys | {"pad": op.padding[0]} | _activation(op.activation)
        case ops.Pool():
            size = op.kernel[0]
            keys = {"size": size, **_stride(op.stride)}
            keys["padding"] = _unless(sum(op.padding[:2]), size - 1)
            return "maxpool" if op.mode == "max" else "local_avgpool", keys
        case maps.ChannelMax():
            return "maxpool", {"maxpool_depth": 1, "out_channels": op.channels}
        case ops.GlobalPool():
            return "avgpool", {}
        case ops.Concat():
            split = {"groups": op.parts, "group_id": op.part} if op.parts > 1 else {}
            return "route", {"layers": sources, **split}
        case ops.Add():
            return "shortcut", {"from": sources[1:], **_activation(op.activation)}
        case maps.WeightedAdd():
            return "shortcut", {
                "from": sources[1:],
                "weights_type": "per_channel" if op.per_channel else "per_feature",
                "weights_normalization": _unless(op.normalization, "none"),
                **_activation(op.activation),
            }
        case ops.Eltwise(operation="product", broadcast=True):
            keys = {"from": sources[1:], **_activation(op.activation)}
            if shapes[0] == shapes[1]:
                return "sam", keys
            return "scale_channels", keys | {"scale_wh": shapes[0][1:] != (1, 1) or None}
        case ops.Upsample() | maps.SumPool():
            stride = op.factor if isinstance(op, ops.Upsample) else -op.factor
            return "upsample", {"stride": stride, "scale": _unless(op.scale, 1)}
        case maps.SpaceToDepth():
            return "reorg" if op.reinterpret else "reorg3d", {"stride": op.block}
        case maps.DepthToSpace():
            return "reorg3d" if op.reinterpret else "reorg", {"stride": op.block, "reverse": 1}
        case maps.Crop():
            keys = {"crop_height": op.size[0], "crop_width": op.size[1], "flip": op.flip}
            return "crop", keys | {"noadjust": op.scale == 1 or None}
        case ops.Dropout():
            return "dropout", {"probability": op.probability}
        case ops.BatchNorm():
            return "batchnorm", {}
        case ops.Activation():
            return "activation", _activation(op)
        case ops.Softmax():
            return "softmax", {"groups": op.groups, "temperature": _unless(op.temperature, 1)}
        case ops.Cost():
            return "cost", {"type": op.form, "scale": _unless(op.scale, 1)}
        case Yolo() | Region() | Grid():
            return _head(op)
    return "empty", {}  # Right for Identity. Reading it back exposes anything else.


def _convolutional(op: ops.Conv) -> Keys:
    size, padding = op.kernel[0], op.padding[0] // op.dilation[0]
    return {
        "batch_normalize": bool(op.norm) or None,
        "filters": op.filters,
        "groups": _unless(op.groups, 1),
        "size": size,
        **_stride(op.stride),
        "dilation": _unless(op.dilation[0], 1),
        **({"pad": 1} if padding == size // 2 else {"padding": padding}),
        **_activation(op.activation),
    }


def _stride(stride: ops.Pair) -> Keys:
    return {"stride": stride[0], "stride_x": _unless(stride[1], stride[0])}


def _activation(activation: ops.Activation) -> Keys:
    return {"activation": _ACTIVATION_NAMES.get(activation, activation.function)}


def _head(head: Head) -> tuple[str, Keys]:
    """A head's fields carry the names of Darknet's keys, with few exceptions."""
    keys = _changed(head, [x.name for x in fields(head) if x.name not in ("nms_beta", "boxes")])
    if isinstance(head, Grid):
        return "detection", keys | {"num": head.boxes, "coords": 4}
    if isinstance(head, Region):
        # OpenCV filters boxes by thresh, and has another default for it.
        return "region", keys | {"num": len(head.anchors), "coords": 4, "thresh": head.thresh}
    if isinstance(head, Yolo):
        keys |= {"num": len(head.anchors), **_nms(head.nms_beta)}
    return "Gaussian_yolo" if isinstance(head, GaussianYolo) else "yolo", keys


def _nms(beta: float | None) -> Mapping[str, Any]:
    if beta is None:
        return {}
    if beta == GREEDY_NMS_BETA:
        return {"nms_kind": "greedynms"}
    return {"nms_kind": "diounms", "beta_nms": beta}
