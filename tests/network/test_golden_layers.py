"""Layer outputs against numbers from Darknet itself."""

import numpy as np
import pytest
import torch

import halfstep

CASES = [
    *("activations", "cfg_syntax", "classifier", "conv", "merge", "pooling", "reorg"),
    *("detection", "gaussian_yolo", "region", "yolo", "yolo_greedynms", "yolo_new_coords"),
    *("header_seen32", "header_transposed"),
]

pytestmark = pytest.mark.filterwarnings("ignore::halfstep.HalfstepWarning")


def check(net, folder, layout=torch.contiguous_format):
    x = torch.from_numpy(np.load(folder / "input.npy")).contiguous(memory_format=layout)
    with torch.no_grad():
        outputs = net.activations(x)
    files = sorted(folder.glob("out_*.npy"))
    assert files
    for file in files:
        expected, found = np.load(file).ravel(), outputs[str(int(file.stem[4:]))].numpy().ravel()
        tolerance = 1e-5 * max(1, np.abs(expected).max())
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, err_msg=file.name)


def test_no_case_is_left_out(shared):
    found = {path.name for path in (shared / "golden/darknet").glob("infer_*")}
    assert found == {f"infer_{case}" for case in CASES}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("case", CASES)
def test_every_layer_matches(shared, case, layout):
    folder = shared / f"golden/darknet/infer_{case}"
    check(halfstep.load(folder / "net.cfg", folder / "net.weights"), folder, layout)


@pytest.mark.parametrize("case", CASES)
def test_every_layer_matches_after_saving(shared, tmp_path, case):
    folder = shared / f"golden/darknet/infer_{case}"
    net = halfstep.load(folder / "net.cfg", folder / "net.weights")
    for suffix in ("cfg", "weights", "safetensors"):
        net.save(tmp_path / f"net.{suffix}")
    check(halfstep.load(tmp_path / "net.cfg", tmp_path / "net.weights"), folder)
    check(halfstep.load(folder / "net.cfg", tmp_path / "net.weights"), folder)
    check(halfstep.load(tmp_path / "net.safetensors"), folder)
