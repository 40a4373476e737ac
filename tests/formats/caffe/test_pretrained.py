"""Public models: their known results, OpenCV's, and the files that we write of them."""

import warnings

import cv2
import numpy as np
import pytest
import torch

import halfstep
from halfstep.formats.caffe.caffemodel import read_caffemodel
from halfstep.ir.arithmetic import CountedBatchNorm, Scale
from halfstep.ir.folding import fold_batchnorm
from halfstep.ir.fusion import fuse_epilogues
from halfstep.ir.schedule import schedule

pytestmark = pytest.mark.filterwarnings("error::halfstep.HalfstepWarning")

LENET = ("lenet/lenet.prototxt", "lenet/lenet_iter_10000.caffemodel")
LENET_V1 = ("lenet-v1-format/lenet.prototxt", "lenet-v1-format/lenet_iter_10000.caffemodel")
LENET_FP16 = (LENET[0], "fp16-derived/lenet_iter_10000.fp16.caffemodel")
YOLOFACE = ("yoloface-50k/yoloface-50k.prototxt", "yoloface-50k/yoloface-50k.caffemodel")
MTCNN = [(f"mtcnn/det{stage}.prototxt", f"mtcnn/det{stage}.caffemodel") for stage in (1, 2, 3)]
FACES = tuple(
    f"yufacedetectnet-v1/yufacedetectnet-open-v1.{suffix}" for suffix in ("prototxt", "caffemodel")
)
FACES_FP16 = (FACES[0], "fp16-derived/yufacedetectnet-open-v1.fp16.caffemodel")
ALL = [LENET, LENET_V1, LENET_FP16, YOLOFACE, *MTCNN, FACES, FACES_FP16]


@pytest.fixture
def paths(models):
    return lambda files: [models / "pretrained" / name for name in files]


def sample(net):
    return torch.rand(1, *net.graph.inputs["data"]) * 2 - 1


def assert_matches_opencv(net, prototxt, caffemodel):
    if not hasattr(cv2.dnn, "readNetFromCaffe"):
        pytest.skip("this OpenCV has no Caffe importer")
    theirs, x = cv2.dnn.readNetFromCaffe(str(prototxt), str(caffemodel)), sample(net)
    theirs.setInput(x.numpy())
    for node, ours in zip(net.graph.outputs, net(x), strict=True):
        expected = torch.from_numpy(theirs.forward(node.removesuffix("/flatten")))
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("files", ALL, ids=lambda files: files[1])
def test_outputs_match_opencv(paths, files):
    assert_matches_opencv(halfstep.load(*paths(files)), *paths(files))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("files", [LENET_V1, YOLOFACE, MTCNN[1], FACES], ids=lambda files: files[1])
def test_opencv_reads_what_we_write(paths, tmp_path, files, precision):
    prototxt, saved = paths(files)[0], tmp_path / "saved.caffemodel"
    original = halfstep.load(*paths(files))
    with warnings.catch_warnings(action="ignore"):  # Some blobs are outside FP16's range.
        original.save(saved, precision)
    again, x = halfstep.load(prototxt, saved), sample(original)
    assert_matches_opencv(again, prototxt, saved)
    for ours, before in zip(again(x), original(x), strict=True):
        assert (ours - before).norm() <= (1e-5 if precision == "fp32" else 1e-2) * before.norm()


@pytest.mark.parametrize("files", [LENET, FACES], ids=lambda files: files[1])
def test_an_fp16_file_is_half_the_size_and_all_fp16(paths, tmp_path, files):
    net, sizes = halfstep.load(*paths(files)), {}
    for precision, dtype in (("fp32", torch.float32), ("fp16", torch.float16)):
        net.save(path := tmp_path / f"{precision}.caffemodel", precision)
        stored = {
            torch.from_numpy(x.tensor).dtype
            for blobs in read_caffemodel(path).values()
            for x in blobs
        }
        assert stored == {dtype}
        sizes[precision] = path.stat().st_size
    assert sizes["fp16"] <= 0.52 * sizes["fp32"]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "pure-fp16", "bf16", "int16", "auto"])
@pytest.mark.parametrize("files", [LENET, LENET_FP16, YOLOFACE], ids=lambda files: files[1])
def test_any_weights_run_under_any_policy(paths, files, precision):
    net = halfstep.load(*paths(files))
    x = sample(net)
    (ours,), (exact,) = halfstep.compile(net, precision)(x), net(x)
    assert (ours - exact).norm() <= (8e-2 if precision == "bf16" else 1e-2) * exact.norm()


@pytest.mark.parametrize(
    ("files", "right"), [(LENET, 9914), (LENET_FP16, 9914), (LENET_V1, 9902)], ids=str
)
def test_lenet_scores_what_opencv_does(paths, shared, cli, files, right):
    (prototxt, weights), mnist = paths(files), shared / "data" / "datasets" / "mnist"
    result = cli("eval", prototxt, mnist, "-w", weights, "--scale", "1/256", "-p", "fp32", "--json")
    assert result.json["top1"] == pytest.approx(right / 10000)


@pytest.mark.parametrize("files", MTCNN, ids=lambda files: files[1])
def test_mtcnn_tells_a_face_from_background(paths, shared, files):
    net, image = halfstep.load(*paths(files)), cv2.imread(str(shared / "data/images/two-faces.jpg"))
    crops = (image[89:165, 298:362], image[280:340, 20:80])
    pixels = np.stack([cv2.resize(crop, net.graph.inputs["data"][1:])[..., ::-1] for crop in crops])
    x = (torch.from_numpy(pixels).permute(0, 3, 2, 1) - 127.5) / 128
    face, background = net.activations(x)["prob1"][:, 1].flatten().tolist()
    assert face >= 0.995
    assert background <= 0.025


def test_a_fully_convolutional_net_takes_other_sizes(paths):
    if not hasattr(cv2.dnn, "readNetFromCaffe"):
        pytest.skip("this OpenCV has no Caffe importer")
    net, x = halfstep.load(*paths(MTCNN[0])), torch.randn(2, 3, 37, 50)
    theirs = cv2.dnn.readNetFromCaffe(*map(str, paths(MTCNN[0])))
    theirs.setInput(x.numpy())
    expected = torch.from_numpy(theirs.forward("prob1"))
    torch.testing.assert_close(halfstep.compile(net, "fp32")(x)[1], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("files", [FACES, FACES_FP16], ids=lambda files: files[1])
def test_predict_takes_the_mean_as_an_option(paths, shared, cli, files):
    (prototxt, weights), image = paths(files), shared / "data" / "images" / "two-faces.jpg"
    options = (
        "--mean",
        "104,117,123",
        "--channel-order",
        "bgr",
        "--threshold",
        "0.9",
        "-p",
        "fp32",
    )
    result = cli("predict", prototxt, image, "-w", weights, *options, "--no-draw", "--json")
    height, width = cv2.imread(str(image)).shape[:2]
    boxes = sorted(each["box"] for each in result.json[0]["detections"])
    expected = [(0.208, 0.057, 0.348, 0.302), (0.664, 0.259, 0.806, 0.482)]
    np.testing.assert_allclose(np.divide(boxes, (width, height) * 2), expected, atol=1e-3)


def test_convolution_norm_scale_and_relu_become_one_step(paths):
    net = halfstep.load(*paths(YOLOFACE))
    graph, _ = fold_batchnorm(net.graph, net.weights().tensors)
    assert any(isinstance(node.op, CountedBatchNorm) for node in net.graph.nodes)
    assert not any(isinstance(node.op, CountedBatchNorm | Scale) for node in graph.nodes)
    steps = fuse_epilogues(graph, schedule(graph)).steps
    assert "Activation" not in {step.node.op.kind for step in steps}


def test_a_training_net_without_its_data_takes_the_size_that_fits_the_weights(paths):
    files = paths(("lenet-v1-format/lenet_solver.prototxt", LENET_V1[1]))
    with pytest.warns(halfstep.HalfstepWarning, match="mnist_train_lmdb.*Assuming 1x28x28"):
        net = halfstep.load(*files)
    deployed = halfstep.load(*paths(LENET_V1))
    x = sample(deployed)
    torch.testing.assert_close(net(x), deployed(x))
    assert net.definition.preprocessing.scale == 1 / 256
