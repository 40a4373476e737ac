"""The whole way in a real browser, against a real server and real training."""

import base64
import fcntl
import re
import shutil

import numpy as np
import onnx
import psutil
import pytest

from tests.cli.conftest import cli
from tests.report.logs import read_log, records, write
from tests.training.tiny import DETECTOR
from tests.ui.conftest import MARKUP, Server

__all__ = ["cli"]

expect = pytest.importorskip("playwright.sync_api").expect
chromium = pytest.importorskip("benchmarks.chromium")
pytestmark = pytest.mark.skipif(not chromium.EXECUTABLE, reason="needs `chromium` on PATH")

PATIENCE_MS = 300_000
NAME = "<b id=made>a & b"
DROP = """([name, encoded]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([Uint8Array.from(atob(encoded), c => c.charCodeAt(0))], name));
  document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


@pytest.fixture
def page(root):
    """Signed in, at a tablet's width. Its scripts must not fail, nor reach another address."""
    errors, addresses = [], set()
    with Server(root) as server, chromium.new_page(768, 1024) as page:
        page.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: addresses.add(request.url.split("/")[2]))
        assert page.goto(server.address.partition("?")[0]).status == 401
        page.goto(server.address)
        try:
            yield page
        finally:
            for job in psutil.Process(server.process.pid).children():
                job.kill()
    assert errors == []
    assert {each for each in addresses if "." in each} == {f"127.0.0.1:{server.port}"}


def press(page, role, name):
    """Tabs to a control and presses it. The page that it is on must fit, and hold no markup."""
    control = page.get_by_role(role, name=name, exact=True).first
    control.wait_for()
    page.wait_for_load_state()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.locator("#made").count() == 0
    for _ in range(80):
        page.keyboard.press("Tab")
        if control.evaluate("control => control === document.activeElement"):
            page.keyboard.press("Space" if role == "checkbox" else "Enter")
            return
    pytest.fail(f"the keyboard does not reach {name}")


def test_from_a_data_set_to_a_downloaded_model_by_keyboard(page, root, tmp_path, cli):
    (root / "tiny.cfg").write_text(re.sub("(random|mosaic)=1", "", DETECTOR))
    assert "token" not in page.url
    expect(page.get_by_role("heading", name="No runs yet")).to_be_visible()
    press(page, "link", "Look at the data")
    press(page, "link", "shapes/shapes.data")
    expect(page.locator("#splits")).to_contain_text("30 images")
    labels = (root / "shapes/images/train-0000.txt").read_text().splitlines()
    page.wait_for_load_state()
    first = page.locator("figure").first
    expect(first.locator(".box")).to_have_count(len(labels))
    first.scroll_into_view_if_needed()
    expect(first.locator("img")).to_have_js_property("naturalWidth", 400)
    first.get_by_role("link").press("Enter")
    expect(page.get_by_role("dialog").locator(".box")).to_have_count(len(labels))
    page.keyboard.press("Escape")

    press(page, "link", "Train on it")
    page.wait_for_url(re.compile("/new"))
    page.locator("[name=model]").select_option("tiny.cfg")
    page.get_by_label("Train in").select_option("bf16")
    page.get_by_label("Save the model in").select_option("fp16")
    page.get_by_label("Unit of the length").select_option("iterations")
    page.locator("[name=length]").fill("40")
    page.locator("[name=name]").fill(NAME)
    expect(page.locator("#equal code")).to_have_text(
        "halfstep train tiny.cfg shapes/shapes.data --precision bf16 --save-precision fp16 "
        f"--iterations 40 --out 'runs/{NAME}'"
    )
    with open(write(root / "by-hand", records(end=False)) / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # As a run from the command line does.
        press(page, "button", "Start training")
        expect(page.locator("#queued")).to_contain_text("It waits for by-hand")
        press(page, "button", "Cancel")
        press(page, "button", "Start again")
        page.locator("#queued").wait_for()
        press(page, "button", "Add an FP32 twin")
        expect(page.get_by_role("heading", name="Nothing to compare yet")).to_be_visible()
        shutil.rmtree(root / "by-hand")
    # From here on nothing is loaded by hand: the page follows both runs.
    expect(page.locator("header .state-finished")).to_have_count(2)
    expect(page.locator("#verdict")).to_contain_text("As accurate?")
    run = root / "runs" / NAME
    log = read_log(run / "log.jsonl")
    score = [record["score"] for record in log if record["event"] == "evaluation"][-1]
    expect(page.locator("#verdict table")).to_contain_text(f"{score:.2%}")

    press(page, "link", NAME)
    press(page, "link", "Try a photograph")
    page.wait_for_url(re.compile("/run/try"))
    photograph = root / "shapes/images/valid-0000.jpg"
    page.evaluate(DROP, [MARKUP, base64.b64encode(photograph.read_bytes()).decode()])
    words = [run / "best.safetensors", photograph, "--threshold", 0.01, "--no-draw", "--json"]
    scores = np.array([each["score"] for each in cli("predict", *words).json[0]["detections"]])
    slider, shown = page.get_by_label("Threshold"), page.locator("#trial .box:visible")
    expect(page.locator("#trial figcaption")).to_have_text(MARKUP)
    slider.press("Home")
    assert len(scores) > 0
    expect(shown).to_have_count(len(scores))
    for _ in range(steps := int(100 * np.median(scores))):
        slider.press("ArrowRight")
    expect(shown).to_have_count(int(sum(scores > (steps + 1) / 100)))
    page.locator("[type=file]").set_input_files(root / "tiny.cfg")
    expect(page.locator("#note")).to_contain_text("tiny.cfg: the file is damaged")

    press(page, "link", "Download")
    press(page, "button", "Convert best-fp16.onnx")
    with page.expect_download() as download:
        press(page, "link", "Download best-fp16.onnx")
    saved = shutil.copy(download.value.path(), tmp_path / download.value.suggested_filename)
    weights = max(onnx.load(saved).graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    assert weights.data_type == onnx.TensorProto.FLOAT16
    row = page.get_by_role("row", name="best-fp16.onnx")
    expect(row).to_contain_text(re.compile(rf"fp16.*{saved.stat().st_size / 1000:.1f} kB", re.S))

    press(page, "link", "Clone")
    expect(page.locator("#equal code")).to_contain_text("bf16 --save-precision fp16 --iterations")
    press(page, "link", "Runs")
    press(page, "checkbox", f"Compare {NAME}")
    expect(page.get_by_role("button", name="Compare")).to_be_disabled()
    press(page, "checkbox", f"Compare {NAME}-fp32")
    press(page, "button", "Compare")
    expect(page.locator("#verdict")).to_contain_text("Faster?")
    press(page, "link", f"{NAME}-fp32")
    press(page, "link", "Delete")
    press(page, "button", "Delete the run")
    expect(page.locator("tbody tr")).to_have_count(1)
    assert list((root / "runs").iterdir()) == [run]
