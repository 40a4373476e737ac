"""Other libraries' models are read whole: no call stays with PyTorch, and any batch is right."""

import onnx
import pytest
import torch
from torch.utils._pytree import tree_leaves

import halfstep
from halfstep.formats.pytorch.whole_graph import foreign_call
from tests.formats.onnx.files import assert_near, run
from tests.formats.pytorch.test_reader import check

pytestmark = [pytest.mark.zoo, pytest.mark.filterwarnings("ignore")]

TIMM = {
    **dict.fromkeys(["resnet18", "mobilenetv3_small_050", "tf_efficientnet_b0"], 64),
    **dict.fromkeys(["convnext_atto", "convnextv2_atto", "mobilevit_xxs", "regnety_002"], 64),
    **dict.fromkeys(["deit_tiny_distilled_patch16_224", "swin_tiny_patch4_window7_224"], 224),
}
TORCHVISION = {
    **dict.fromkeys(["efficientnet_b0", "convnext_tiny", "shufflenet_v2_x0_5", "densenet121"], 64),
    **{"regnet_x_400mf": 64, "deeplabv3_mobilenet_v3_large": 64, "swin_t": 128, "vit_b_32": 224},
}


def assert_whole(model, side):
    assert foreign_call(check(model.eval(), torch.rand(2, 3, side, side))) is None


@pytest.mark.parametrize(("name", "side"), TIMM.items())
def test_timm(name, side):
    assert_whole(pytest.importorskip("timm").create_model(name), side)


@pytest.mark.parametrize(("name", "side"), TORCHVISION.items())
def test_torchvision(name, side):
    options = {"weights_backbone": None} if name.startswith("deeplab") else {}
    assert_whole(pytest.importorskip("torchvision").models.get_model(name, **options), side)


def test_u_net():
    library = pytest.importorskip("segmentation_models_pytorch")
    assert_whole(library.Unet("resnet18", encoder_weights=None), 64)


@pytest.mark.parametrize("name", ["yolo11n", "yolov8s"])
def test_ultralytics_with_box_decoding(name, tmp_path):
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    assert_whole(model := tasks.DetectionModel(f"{name}.yaml", verbose=False), 64)
    engine, x = halfstep.compile(model, "fp32"), torch.rand(3, 3, 64, 96)
    engine(x[:1])
    engine.save(tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "model.onnx").metadata_props  # PyTorch's exporter writes none.
    assert_near(run(tmp_path / "model.onnx", x).values(), tree_leaves(model(x)))
