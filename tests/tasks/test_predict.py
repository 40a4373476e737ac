import json

import cv2
import numpy as np
import pytest
import torch

import halfstep
from halfstep import HalfstepError, HalfstepWarning
from halfstep.data.images import read_image, write_image
from halfstep.data.samples import ClassificationSet
from halfstep.detection.decode import decode
from halfstep.detection.nms import suppress
from halfstep.ir.heads import heads_of
from halfstep.tasks.drawing import class_colour, draw
from halfstep.tasks.evaluate import Scoring, evaluate
from halfstep.tasks.labels import Detection, Label
from halfstep.tasks.predict import Prediction

# What OpenCV 4.14 finds, with its own half-pixel resizing.
PRETRAINED = [
    (
        "yolo-fastest-1.1/yolo-fastest-1.1",
        None,
        "coco",
        "dog",
        {"car": 0.90, "dog": 0.65, "cat": 0.57, "bicycle": 0.53},
    ),
    (
        "yolo-fastest-1.1/yolo-fastest-1.1-xl",
        None,
        "coco",
        "dog",
        {"dog": 0.96, "bicycle": 0.89, "car": 0.84},
    ),
    ("yolo-lite-coco/trial6", "trial6_653550", "coco", "dog", {"dog": 0.72, "car": 0.62}),
    (
        "yolo-lite-voc/tiny-yolov2-trial3",
        None,
        "voc",
        "dog",
        {"car": 0.83, "bicycle": 0.77, "dog": 0.65},
    ),
    (
        "mobilenetv2-yolov3-nano-voc/MobileNetV2-YOLOv3-Nano-voc",
        None,
        "voc",
        "person",
        {"person": 1.00, "horse": 0.99, "dog": 0.97},
    ),
]


@pytest.mark.parametrize(("model", "weights", "names", "image", "expected"), PRETRAINED)
def test_pretrained_models_find_what_opencv_finds(shared, model, weights, names, image, expected):
    cfg = shared / f"data/darknet/pretrained/{model}.cfg"
    weights = cfg.with_name(f"{weights or cfg.stem}.weights")
    net = halfstep.load(cfg, weights, names=shared / f"data/darknet/names/{names}.names")
    path = shared / f"data/images/{image}.jpg"

    size = net.graph.inputs["input"][1:]
    resized = cv2.resize(read_image(path), size[::-1])
    with torch.no_grad():
        raws = net(torch.from_numpy(resized).permute(2, 0, 1)[None] / 255)
    found = suppress(decode([head for _, head in heads_of(net.graph)], raws, size, 0.5)[0], 0.45)
    best = {
        net.definition.names[c]: s
        for c, s in zip(found.classes[::-1], found.scores[::-1], strict=True)
    }
    assert best == pytest.approx(expected, abs=0.006)

    # Darknet's resizing samples other pixels, which moves the scores and not the findings.
    (prediction,) = halfstep.compile(net).predict([path])
    assert set(expected) <= {detection.name for detection in prediction.detections}


@pytest.fixture
def detector(shared):
    folder = shared / "golden/darknet/cli_map"
    net = halfstep.load(folder / "net.cfg", folder / "net.weights")
    return halfstep.compile(net, "fp32"), folder / "img"


@pytest.mark.parametrize(("case", "threshold"), [("cli_map", 0.43), ("cli_map_letterbox", 0.83)])
def test_boxes_on_images_of_any_shape_are_darknets(shared, case, threshold):
    folder = shared / "golden/darknet" / case
    engine = halfstep.compile(halfstep.load(folder / "net.cfg", folder / "net.weights"), "fp32")
    frames = json.loads((folder / f"test_thresh_{threshold}.json").read_text())
    for frame, ours in zip(
        frames, engine.predict(folder / "img", threshold=threshold), strict=True
    ):
        height, width, _ = read_image(ours.source).shape
        theirs = sorted(frame["objects"], key=lambda found: -found["confidence"])
        for expected, found in zip(theirs, ours.detections, strict=True):
            x, y, w, h = expected["relative_coordinates"].values()
            box = np.clip([x - w / 2, y - h / 2, x + w / 2, y + h / 2], 0, 1) * (
                [width, height] * 2
            )
            assert found.name == expected["name"]
            assert found.score == pytest.approx(expected["confidence"], abs=1e-5)
            assert found.box == pytest.approx(box, abs=1e-3)


def test_arrays_give_what_their_files_give(detector, tmp_path):
    engine, images = detector
    rgb = read_image(images / "0.ppm")
    write_image(tmp_path / "grey.png", rgb[..., :1])
    rgba = np.dstack([rgb, np.zeros_like(rgb[..., 0])])
    reversed_view = rgb[..., ::-1].copy()[..., ::-1]

    def boxes(source):
        return [prediction.detections for prediction in engine.predict(source)]

    assert boxes(rgb)[0]
    assert boxes(rgb) == boxes([rgba]) == boxes(rgb[None]) == boxes(str(images / "0.ppm"))
    assert boxes(reversed_view) == boxes(rgb)
    assert boxes(rgb[..., 0]) == boxes(tmp_path / "grey.png")
    assert engine.predict([]) == []


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros((8, 8, 3), np.float32), "float32 of shape"),
        (np.zeros((3, 8, 8), np.uint8), r"\(height, width, 3\)"),
        (np.zeros((0, 8, 3), np.uint8), r"shape \(0, 8, 3\)"),
        (torch.zeros(1, 3, 48, 64), "call the engine itself"),
        (None, "NoneType"),
        ("nothing.jpg", "nothing.jpg: no such image"),
    ],
)
def test_a_source_that_would_be_misread_is_refused(detector, source, message):
    with pytest.raises(HalfstepError, match=message):
        detector[0].predict(source)


@pytest.mark.parametrize("name", ["a.jpg", "a.mp4"])
def test_a_damaged_file_is_fatal_if_named_and_reported_if_only_found(detector, tmp_path, name):
    engine, images = detector
    (tmp_path / name).write_text("not a picture")
    write_image(tmp_path / "b.png", read_image(images / "0.ppm"))
    with pytest.raises(HalfstepError, match=name):
        engine.predict(tmp_path / name)
    with pytest.warns(HalfstepWarning, match=rf"{name}.*left out"):
        assert [found.source for found in engine.predict(tmp_path)] == [str(tmp_path / "b.png")]


def test_a_plain_module_cannot_predict():
    with pytest.raises(HalfstepError, match="plain PyTorch module"):
        halfstep.compile(torch.nn.Conv2d(3, 3, 1)).predict([])


@pytest.mark.parametrize("as_files", [False, True])
def test_top_k_equals_a_recount(tmp_path, as_files):
    net, random = halfstep.load("mlp"), np.random.default_rng(0)
    images = random.integers(256, size=(40 if as_files else 700, 28, 28, 1), dtype=np.uint8)
    labels = random.integers(10, size=len(images))
    with torch.no_grad():
        (scores,) = net.double()(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
    hits = scores.flatten(1).topk(3).indices.numpy() == labels[:, None]
    if as_files:
        for index, image in enumerate(images):
            write_image(tmp_path / f"{index:02}.png", image)
        images = sorted(tmp_path.iterdir())

    dataset = ClassificationSet(tuple("0123456789"), images, labels)
    result = evaluate(halfstep.compile(net.float(), "fp32"), dataset, Scoring(top=3)).as_json()
    assert (result["top1"], result["topk"]) == (hits[:, 0].mean(), hits.any(1).mean())
    assert sum(row["correct"] for row in result["classes"]) == hits[:, 0].sum()


@pytest.mark.filterwarnings("ignore::halfstep.HalfstepWarning")
@pytest.mark.parametrize(("value", "top1"), [(0, 0.25), (np.nan, 0)])
def test_a_network_that_says_nothing_is_not_always_right(value, top1):
    class Blank:
        definition, device = halfstep.load("mlp").definition, torch.device("cpu")

        def __call__(self, x):
            return (torch.full((len(x), 10, 1, 1), float(value)),)

    dataset = ClassificationSet(tuple("0123456789"), np.zeros((4, 28, 28, 1), "u1"), np.arange(4))
    assert evaluate(Blank(), dataset).top1 == top1


def test_a_box_is_drawn_where_it_is_with_a_tag_above():
    image = np.zeros((200, 300, 1), np.uint8)
    picture = draw(image, Prediction("", None, (Detection(1, "café", 0.9, (50, 80, 250, 180)),)))
    assert not image.any()
    for edge in (picture[80:180, 50], picture[80:180, 249], picture[179, 50:250]):
        assert (edge == class_colour(1)).all()
    assert not picture[90:170, 60:240].any()
    assert not picture[180:].any()
    assert len(np.unique(picture[65:80, 50:100].reshape(-1, 3), axis=0)) > 2


def test_odd_boxes_and_tiny_images_can_be_drawn():
    boxes = [(0, 0, 4, 3), (2, 1, 2, 1), (4, 0, 4, 3)]
    detections = tuple(Detection(99, "猫", 0.5, box) for box in boxes)
    prediction = Prediction("", None, detections, (Label(0, "a", -3.0),))
    assert draw(np.zeros((3, 4, 3), np.uint8), prediction, 2).shape == (6, 8, 3)
