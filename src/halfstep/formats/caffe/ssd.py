"""SSD's layers and label maps. DetectionOutput and MultiBoxLoss are the halves of one head."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from halfstep import limits
from halfstep.errors import HalfstepError, warn
from halfstep.files import StrPath
from halfstep.formats.caffe import schema
from halfstep.formats.caffe.layer import BlobSpec, Converter, LayerBuilder, Value
from halfstep.formats.caffe.schema import Message
from halfstep.formats.caffe.ssd_heads import read_detection_output, read_multibox_loss
from halfstep.formats.caffe.text import Text, find_file, read_message
from halfstep.formats.lines import as_name
from halfstep.formats.model import Definition
from halfstep.ir.graph import Node
from halfstep.ir.ops import Activation, Concat, Identity, Softmax
from halfstep.ir.reshaping import Permute, Reshape
from halfstep.ir.ssd import JoinPriors, MultiBoxLoss, Normalize, PriorBox, Ssd
from halfstep.recipe import Evaluation

_CURVES: Mapping[str, Any] = {"11point": "11point", "MaxIntegral": "envelope", "Integral": "raw"}
_SHARED = {
    "columns": "num_classes",
    "background": "background_label_id",
    "coding": "code_type",
    "use_variances": "the encoding of variances",
}


def _permute(layer: LayerBuilder) -> Value:
    order = tuple(layer.spec.permute_param.order)
    if order[:1] not in ((), (0,)):
        layer.fail("it moves the batch axis, which stays first here. Start the order with 0.")
    return layer.add(Permute(tuple(axis - 1 for axis in order[1:])))


def _normalize(layer: LayerBuilder) -> Value:
    layer.axis(1)
    settings = layer.spec.norm_param
    op = Normalize(settings.across_spatial, settings.channel_shared, settings.eps)
    return layer.add(op, blobs=[BlobSpec("scale", layer.filler(settings, "scale_filler", 1.0))])


def _prior_box(layer: LayerBuilder) -> Value:
    settings = layer.spec.prior_box_param
    variances = tuple(settings.variance) or (0.1,)
    if len(variances) not in (1, 4) or min(variances) <= 0:
        layer.fail("it needs one variance or four, all above 0.", "prior_box_param", "variance")
    op = PriorBox(
        sizes=_sizes(layer),
        variances=(variances * 4)[:4],
        image=_both_axes(layer, "img_size", "img_h", "img_w"),
        step=_both_axes(layer, "step", "step_h", "step_w"),
        offset=settings.offset,
        clip=settings.clip,
    )
    return layer.add(op, batch=1)


def _sizes(layer: LayerBuilder) -> tuple[tuple[float, float], ...]:
    settings = layer.spec.prior_box_param
    for key in ("min_size", "max_size"):
        if not all(abs(size) <= limits.IMAGE.most for size in getattr(settings, key)):
            layer.fail(f"its {key} fits no image. Give it in pixels.", "prior_box_param", key)
    # Caffe drops the fractions, so those are the priors that a trained model has learnt.
    least, most = (
        [int(size) for size in sizes] for sizes in (settings.min_size, settings.max_size)
    )
    if min(least, default=0) < 1:
        layer.fail("it needs a min_size of 1 pixel or more.", "prior_box_param", "min_size")
    if most and (
        len(most) != len(least) or any(map(float.__ge__, settings.min_size, settings.max_size))
    ):
        layer.fail("give each min_size a larger max_size, or none.", "prior_box_param", "max_size")
    ratios = [1.0]
    for ratio in settings.aspect_ratio:
        if ratio <= 0:
            layer.fail("give each aspect_ratio above 0.", "prior_box_param", "aspect_ratio")
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if settings.flip else [ratio]
    sizes: list[tuple[float, float]] = []
    for index, side in enumerate(least):
        squares = [side, math.sqrt(side * most[index])] if most else [side]
        sizes += [(float(square), float(square)) for square in squares]
        sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
    return tuple(sizes)


def _both_axes(layer: LayerBuilder, both: str, down: str, across: str) -> Any:
    settings = layer.spec.prior_box_param
    if not any(map(settings.HasField, (both, down, across))):
        return None
    apart = settings.HasField(down) or settings.HasField(across)
    values = tuple(getattr(settings, name) for name in ((down, across) if apart else (both, both)))
    if min(values) <= 0:
        layer.fail(f"give {both}, or {down} and {across}, above 0.", "prior_box_param")
    return values


def _detection_output(layer: LayerBuilder) -> Value:
    return layer.add(read_detection_output(layer.text), layer.bottoms[:3], batch=1)


def _multibox_loss(layer: LayerBuilder) -> Value:
    head, settings = read_multibox_loss(layer.text), layer.spec.multibox_loss_param
    loss = layer.add(MultiBoxLoss(head, settings.use_difficult_gt), scalar=True)
    layer.add(head, layer.bottoms[:3], batch=1)
    return loss


CONVERTERS = {
    "Permute": Converter(_permute),
    "Normalize": Converter(_normalize),
    "PriorBox": Converter(_prior_box, bottoms=2),
    "DetectionOutput": Converter(_detection_output, bottoms=range(3, 5)),  # A fourth is to draw on.
    "MultiBoxLoss": Converter(_multibox_loss, bottoms=4),
    # It scores a whole data set, so `complete` puts it into the recipe.
    "DetectionEvaluate": Converter(lambda _: (), bottoms=2),
}


def join_heads(nodes: Sequence[Node]) -> list[Node]:
    """Keeps priors in FP32 on their way to a head, and has each head read logits."""
    joined: dict[str, Node] = {}
    priors: set[str] = set()
    losses = [node for node in nodes if isinstance(node.op, Ssd) and node.op.scores != "given"]
    for node in nodes:
        if node.op in (Concat(axis=2, of_maps=False), Identity()) and priors.issuperset(
            node.inputs
        ):
            node = replace(node, op=JoinPriors())
        if isinstance(node.op, PriorBox | JoinPriors):
            priors.add(node.name)
        elif isinstance(node.op, Ssd) and node not in losses:
            node = _reading_logits(node, node.op, joined)
        joined[node.name] = node
    # One net may hold both halves. Two heads would then report every object twice.
    selecting = {n.inputs for n in joined.values() if isinstance(n.op, Ssd) and n not in losses}
    return [node for node in joined.values() if node not in losses or node.inputs not in selecting]


def _reading_logits(node: Node, head: Ssd, before: Mapping[str, Node]) -> Node:
    """The head takes over the softmax or the logistic function, if it can find one."""
    squashed = before.get(node.inputs[1])
    while squashed and isinstance(squashed.op, Reshape | Identity):
        squashed = before.get(squashed.inputs[0])
    if squashed is None:
        return node
    logits, columns = squashed.inputs[0], None
    if (rows := before.get(logits)) and isinstance(rows.op, Reshape):
        logits, columns = rows.inputs[0], rows.op.sizes[-1:]
    if squashed.op == Activation("logistic"):
        head = replace(head, scores="logistic")
    elif squashed.op == Softmax(axis=2) and columns == (head.columns,):
        head = replace(head, scores="softmax")
    else:
        return node
    return replace(node, op=head, inputs=(node.inputs[0], logits, node.inputs[2]))


def complete(definition: Definition, layers: Sequence[Text], solver: Text | None) -> Definition:
    """Adds to a detector what the `layers` of its other phases and nets say about it."""
    heads = [(node, node.op) for node in definition.graph.nodes if isinstance(node.op, Ssd)]
    if not heads:
        return definition
    by_type = {layer.message.type: layer for layer in reversed(layers)}
    last, head = heads[-1]
    if len(heads) == 1:
        head = _with_both_halves(head, by_type)
        definition = replace(definition, graph=definition.graph.with_ops({last.name: head}))

    recipe, augmentation = definition.recipe, definition.recipe.augmentation
    if augmentation.windowing and (loss := by_type.get("MultiBoxLoss")):
        difficult = loss.message.multibox_loss_param.use_difficult_gt
        windowing = replace(augmentation.windowing, difficult=difficult)
        augmentation = replace(augmentation, windowing=windowing)
    training, test = (
        feed and replace(feed, background=_background(head), agnostic=head.loss.agnostic)
        for feed in (recipe.training_feed, recipe.test_feed)
    )
    recipe = replace(
        recipe,
        augmentation=augmentation,
        training_feed=training,
        test_feed=test,
        evaluation=_evaluation(by_type.get("DetectionEvaluate"), solver),
    )
    return replace(definition, recipe=recipe, names=definition.names or _names(head, layers))


def _with_both_halves(head: Ssd, layers: Mapping[str, Text]) -> Ssd:
    halves = (("DetectionOutput", read_detection_output), ("MultiBoxLoss", read_multibox_loss))
    for (kind, read), own in zip(halves, ("selection", "loss"), strict=True):
        if layer := layers.get(kind):
            other = read(layer)
            head = replace(head, **{own: getattr(other, own)})
            if keys := [key for x, key in _SHARED.items() if getattr(other, x) != getattr(head, x)]:
                warn(
                    f"{layer.place()}: layer {layer.message.name} disagrees with the net's other "
                    f"half on {' and '.join(keys)}, so there its own setting is not used."
                )
    return head


def _background(head: Ssd) -> int:
    """The label that no class has."""
    return head.classes if head.background is None else head.background


def _names(head: Ssd, layers: Sequence[Text]) -> tuple[str, ...]:
    """From a label map that a layer names, or else one beside the net, if it has the right size."""
    folder = layers[0].path.parent
    written = (
        settings.label_map_file
        for layer in layers
        for settings in (
            layer.message.annotated_data_param,
            layer.message.detection_output_param.save_output_param,
        )
    )
    found = [
        read_label_map(path, _background(head))
        for name in written
        if (path := find_file(name, folder))
    ]
    if not found and len(beside := list(folder.glob("*label*map*.prototxt"))) == 1:
        with suppress(HalfstepError):  # Nobody asked for this file.
            found = [read_label_map(beside[0], _background(head))]
    return next((names for names in found if len(names) == head.classes), ())


def _evaluation(layer: Text | None, solver: Text | None) -> Evaluation | None:
    if layer is None and not (solver and solver.message.eval_type == "detection"):
        return None
    settings: Message = (
        layer.message.detection_evaluate_param if layer else schema.new("DetectionEvaluate")
    )
    # `caffe test_detection` has another default than a solver.
    version = solver.message.ap_version if solver else "11point"
    if solver and version not in _CURVES:
        solver.fail(f"ap_version is {version!r}. Use one of {', '.join(_CURVES)}.", "ap_version")
    return Evaluation(
        overlap=settings.overlap_threshold,
        curve=_CURVES[version],
        difficult=settings.evaluate_difficult_gt,
        in_pixels=bool(settings.name_size_file),
    )


def read_label_map(path: StrPath, background: int = 0) -> tuple[str, ...]:
    """The class names in a label map: all labels but the background's, in their order."""
    text = read_message(path, "LabelMap")
    names: dict[int, str] = {}
    for index, item in enumerate(text.message.item):
        name = as_name(item.display_name or item.name)
        if not name or not item.HasField("label") or item.label < 0:
            text.inside("item", index).fail(
                "the item needs a name and a label from 0 up. Add them."
            )
        # Several names may share a label, to merge the classes of a data set.
        names.setdefault(item.label, name)
    names.pop(background, None)
    if not names:
        raise HalfstepError(f"{path}: it names no class but the background. Add an item for each.")
    limits.CLASSES.check(max(names), path)
    if max(names) > len(names) * 1000:
        raise HalfstepError(f"{path}: it has the label {max(names)}. Number the classes from 1.")
    labels = (label for label in range(max(names) + 1) if label != background)
    return tuple(names.get(label, f"label {label}") for label in labels)
