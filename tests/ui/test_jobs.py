"""The queue, with real `halfstep train` processes where a stand-in would prove nothing."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from safetensors import safe_open

from halfstep.ui.runs import Run, last_error
from halfstep.ui.workspace import Workspace
from tests.cli.conftest import cli
from tests.report.logs import FIXTURE, read_log, records, write
from tests.ui.conftest import Server, eventually, text_of

__all__ = ["cli"]

LONG = {"length": "1000000", "batch": "4"}


@pytest.fixture
def started(monkeypatch):
    """The command lines of the jobs, each of which only sleeps."""
    lines = []

    def start(self, module, *words, **streams):
        lines.append(words)
        return subprocess.Popen([sys.executable, "-Sc", "input()", *words], stdin=-1, **streams)

    monkeypatch.setattr(Workspace, "start", start)
    return lines


def test_servers_that_share_a_folder_start_each_job_once_and_in_order(open_browser, root, started):
    browsers = [open_browser(root) for _ in range(3)]
    keys = [browsers[at % 3].queue(name) for at, name in enumerate("cab")]
    around = open_browser(root.parent)
    around.settled("/")
    for count, key in enumerate(keys, 1):
        around.site.queue.advance()
        assert len(started) == count - 1
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda each: each.site.queue.advance(), browsers))
        assert [words[-1] for words in started] == keys[:count]
        assert open_browser(root).post("/run/stop", run=key).status_code == 303
        eventually(lambda key=key: browsers[0].state(key) == "stopped")
    assert not browsers[0].site.queue.advance()


def test_a_cancelled_job_waits_until_it_is_resumed(browser, started):
    key = browser.queue("a")
    assert browser.post("/run/resume", run=key).status_code == 400
    browser.post("/run/stop", run=key)
    browser.site.queue.advance()
    assert (browser.state(key), started) == ("stopped", [])
    browser.post("/run/resume", run=key)
    browser.wait_for(key, "starting")
    assert started == [("train", "mlp", "digits", "--iterations", "2", "--out", key, "--resume")]
    assert browser.post("/run/delete", run=key).status_code == 400


def test_a_killed_job_fails_and_stopping_it_signals_nobody(browser, root, started):
    key = browser.queue("a")
    browser.wait_for(key, "starting")
    browser.site.queue._children[0].kill()
    browser.wait_for(key, "failed")
    assert "ended without a message" in browser.text("/run", run=key)
    with open(root / key / "job.log", "a") as output:
        bystander = Workspace(root).start("", "train", stdout=output)
    browser.post("/run/stop", run=key)
    bystander.communicate(b"\n")
    assert bystander.returncode == 0


def test_a_twin_of_a_timed_run_takes_its_iterations(browser, root, started):
    key = browser.queue("a", model="classifier", unit="minutes", precision="bf16", twin="on")
    browser.wait_for(key, "starting")
    write(root / key, records("bf16", steps=37))
    browser.site.queue._children[0].kill()
    browser.wait_for("runs/a-fp32", "starting")
    assert " ".join(started[1][3:]) == "--precision fp32 --iterations 37 --out runs/a-fp32"
    assert "Compare with its twin" in browser.text("/run", run=key)


def test_a_stored_job_starts_unless_it_is_of_a_later_version(browser, root, started):
    stored = (FIXTURE.parent / "job-v1.json").read_text()
    for name, text in {"a": stored.replace('"version": 1', '"version": 2'), "b": stored}.items():
        (root / "runs" / name).mkdir(parents=True)
        (root / "runs" / name / "job.json").write_text(text)
        browser.site.queue.advance()
    assert started == [("train", "mlp", "digits", "--epochs", "2", "--out", "runs/b")]
    assert "job.json has version 2" in browser.text("/run", run="runs/a")


def test_the_message_of_a_failure_is_found():
    assert last_error("warning: a\nerror: b.cfg:3: two\nlines\n") == "b.cfg:3: two\nlines"
    assert last_error("Usage: x\n\nError: No such option\n") == "No such option"
    traceback = 'Traceback (most recent call last):\n  File "a"\n    b\nMemoryError: c\n'
    assert last_error(f"run a\n{traceback}") == "MemoryError: c"
    assert last_error("training 3/9\n") == ""


def test_a_job_and_the_queue_outlive_the_server(open_browser, root, cli):
    form = {"model": "mlp", "data": "digits", "unit": "iterations", "precision": "fp32", **LONG}
    (root / "bad.cfg").write_text("[net]\nwidth=32\n")
    run, key = Run(root / "runs/a $(b)"), "runs/a $(b)"
    with Server(root) as server:
        assert server.ask("POST", "/new", **form, name="a $(b)")[0] == 303
        assert server.ask("POST", "/new", **form | {"model": "bad.cfg"}, name="next")[0] == 303
        (job,) = eventually(psutil.Process(server.process.pid).children)
        eventually(lambda: "train" in job.cmdline())
        assert server.token not in repr([job.environ(), job.cmdline(), run.job()])
        taken = cli("ui", root, "--port", server.port)
        assert (taken.code, "Choose another --port" in taken.err) == (2, True)
    try:
        browser = open_browser(root)
        eventually(lambda: browser.site.status(key).outline.iteration)
        assert (browser.state(key), browser.state("runs/next")) == ("running", "queued")
        assert "What really ran" in text_of(browser.settled("/run", run=key))
        browser.post("/run/stop", run=key)
        browser.wait_for(key, "stopped")
    finally:
        if run.is_running():
            job.kill()
    stop = read_log(run.log)[-1]
    assert int(run.checkpoints()[0].stem) == stop["iteration"] > 0
    browser.wait_for("runs/next", "failed")
    assert "The run failed bad.cfg:1: no layer follows" in browser.text("/run", run="runs/next")


def test_a_trained_model_is_tried_converted_and_deleted_whole(browser, root, cli, monkeypatch):
    monkeypatch.chdir(root)
    words = ["mlp", "digits", "--iterations", 9, "--batch", 4, "--save-precision", "fp16"]
    assert cli("train", *words, "-p", "fp32", "--out", "runs/a").code == 0
    names = {"run": "runs/a", "source": "model.safetensors"}
    browser.post("/run/convert", **names, file="model-bf16.safetensors")

    photograph = root / "digits/val/light/0.png"
    (expected,) = cli("predict", "runs/a/model.safetensors", photograph, "--no-draw", "--json").json
    text = text_of(browser.post("/run/predict", photograph.read_bytes(), **names))
    assert " ".join(f"{x['name']} {x['score']:.2f}" for x in expected["classes"]) in text
    refused = browser.post("/run/predict", b"text", **names, name="a.jpg")
    assert (refused.status_code, "a.jpg: the file is damaged" in refused.text) == (400, True)

    text = text_of(browser.settled("/run/files", **names))
    assert re.search(r"fp16 model.safetensors 1\d\d kB Download", text)
    assert re.search(r"fp32 model.weights 3\d\d kB Download", text)
    with browser.get("/run/download", **names, file="model-bf16.safetensors") as response:
        (root / "downloaded").write_bytes(response.data)
    with safe_open(root / "downloaded", "pt") as file:
        assert {file.get_slice(key).get_dtype() for key in list(file.keys())} == {"BF16"}
    assert browser.get("/run/download", **names, file="../../digits").status_code == 404
    os.utime(root / "runs/a/exports/model-bf16.safetensors", (0, 0))  # As after more training.
    assert browser.get("/run/download", **names, file="model-bf16.safetensors").status_code == 404

    browser.post("/run/delete", run="runs/a")
    assert list((root / "runs").rglob("*")) == []


@pytest.mark.slow
def test_a_run_from_the_command_line_is_stopped_and_resumed(browser, root):
    words = ["train", "mlp", "digits", "--iterations", "1000000", "--batch", "4", "--out", "mine"]
    with subprocess.Popen([sys.executable, "-m", "halfstep", *words], cwd=root) as process:
        try:
            eventually(lambda: Run(root / "mine").log_bytes())
            eventually(lambda: browser.site.status("mine").outline.iteration)
            browser.post("/run/stop", run="mine")
            assert process.wait(100) == 128 + signal.SIGTERM
        finally:
            process.kill()
    assert browser.state("mine") == "stopped"
    browser.settled("/")
    reached = browser.site.status("mine").outline.iteration
    browser.post("/run/resume", run="mine")
    browser.wait_for("mine", "running")
    eventually(lambda: browser.site.status("mine").outline.iteration > reached)
    steps = [x["iteration"] for x in read_log(root / "mine/log.jsonl") if x["event"] == "step"]
    assert steps == list(range(1, len(steps) + 1))
