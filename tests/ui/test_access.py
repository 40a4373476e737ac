"""Who gets in, and that nothing outside the folder is read or written."""

import json
import shutil

import pytest

from halfstep.data.sources import open_for_training
from halfstep.errors import HalfstepError
from halfstep.files import CONFINE
from halfstep.formats.reading import read
from halfstep.ui.access import Gate
from halfstep.ui.app import create_app
from halfstep.ui.site import UPLOAD_BYTES
from tests.report.logs import records, write
from tests.ui.conftest import text_of

FORM = {"model": "mlp", "data": "digits", "length": "2", "unit": "iterations"}


def test_every_address_needs_the_token(browser, root):
    stranger = browser.app.test_client()
    for rule in browser.app.url_map.iter_rules():
        path = rule.rule.replace("<path:filename>", "ui.js")
        for method in rule.methods:
            for query in ({}, {"token": "é"}, {"token": ""}):
                response = stranger.open(path, method=method, data=FORM, query_string=query)
                assert response.status_code == 401, (method, path)
                assert str(root) not in response.text
    assert not (root / "runs").exists()


def test_the_token_becomes_a_cookie_that_scripts_and_referrers_do_not_see(browser):
    client = browser.app.test_client()
    response = client.get(f"/?token={browser.gate.token}")
    assert "HttpOnly" in response.headers["Set-Cookie"]
    assert response.headers["Referrer-Policy"] == "strict-origin"
    assert browser.gate.token not in response.text
    assert client.get("/new").status_code == 200
    header = {"Authorization": f"token {browser.gate.token}"}
    assert browser.app.test_client().get("/", headers=header).status_code == 200


def test_the_link_that_opens_the_browser_works_once(browser):
    link = f"/?token={browser.gate.ticket()}"
    assert [browser.app.test_client().get(link).status_code for _ in range(2)] == [200, 401]


@pytest.mark.parametrize(
    ("listens", "host", "code"),
    [
        ("127.0.0.1", "127.0.0.1:8016", 200),
        ("127.0.0.1", "[::1]:9000", 200),
        ("127.0.0.1", "other.example", 403),
        ("127.0.0.1", "localhost.other.example:8016", 403),
        ("127.0.0.1", "other.example@localhost", 403),
        ("127.0.0.1", "192.0.2.1", 403),
        ("0.0.0.0", "192.0.2.1:8016", 200),
        ("0.0.0.0", "other.example:8016", 403),
    ],
)
def test_only_its_own_names_are_answered(browser, listens, host, code):
    gate = Gate(listens)
    client = create_app(browser.site, gate).test_client()
    assert client.get(f"/?token={gate.token}", headers={"Host": host}).status_code == code


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.example"},
        {"Origin": "http://localhost:1234"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
    ],
)
def test_another_origin_cannot_use_the_cookie(browser, root, headers):
    assert browser.client.post("/new", data=FORM, headers=headers).status_code == 403
    assert not (root / "runs").exists()
    own = {"Origin": "http://localhost", "Sec-Fetch-Site": "same-origin"}
    assert browser.client.post("/new", data=FORM, headers=own).status_code == 303


def test_no_request_names_a_path_outside(browser, root, tmp_path):
    write(tmp_path / "other", records())
    (root / "link").symlink_to(tmp_path / "other")
    for key in ("../other", str(tmp_path / "other"), "link", "%2e%2e/other", "digits/../..", "\0"):
        assert browser.get("/run", run=key).status_code == 403
        assert browser.post("/run/delete", run=key).status_code == 403
        assert browser.get("/dataset", data=key).status_code == 403
        for field in ("data", "model", "weights", "precision"):
            assert browser.post("/new", FORM | {field: key}).status_code == 403
    for name in ("../x", "/x", ".", "a\nb", "x" * 300):
        assert browser.post("/new", FORM | {"name": name}).status_code == 400
    assert (tmp_path / "other/log.jsonl").exists()
    assert not (root / "runs").exists()
    assert "No runs yet" in browser.text("/")
    assert "are not followed: link" in browser.text("/datasets")


def test_runs_are_not_written_through_a_link(browser, root, tmp_path):
    (tmp_path / "other").mkdir()
    (root / "runs").symlink_to(tmp_path / "other")
    assert browser.post("/new", FORM).status_code == 403
    (root / "runs").unlink()
    key = browser.queue("a")
    (root / key / "checkpoints").symlink_to(tmp_path / "other")
    browser.wait_for(key, "failed")
    assert "checkpoints: it leads outside" in browser.text("/run", run=key)
    assert list((tmp_path / "other").iterdir()) == []


def test_links_in_a_run_folder_are_not_served(browser, root, tmp_path):
    (tmp_path / "secret").write_text("error: secret")
    run = write(root / "a", records())
    for name in ("model.safetensors", "job.log"):
        (run / name).symlink_to(tmp_path / "secret")
    assert browser.get("/run/download", run="a", file="model.safetensors").status_code == 404
    assert "secret" not in browser.text("/run/output", run="a")


def test_a_planted_job_is_checked_like_a_form(browser, root):
    settings = {"model": "mlp", "data": "digits", "epochs": "--out=../x"}
    (root / "runs/a").mkdir(parents=True)
    (root / "runs/a/job.json").write_text(json.dumps({"settings": settings, "queued": 1}))
    browser.wait_for("runs/a", "failed")
    assert "--epochs is '--out=../x'" in browser.text("/run", run="runs/a")


def replace_by_link(path, tmp_path):
    path.symlink_to(shutil.move(path, tmp_path / path.name))


@pytest.mark.parametrize(
    ("data", "moved"),
    [
        ("digits", "digits/train/dark"),
        ("digits", "digits/val/dark/0.png"),
        ("shapes/shapes.data", "shapes/shapes.names"),
        ("shapes/shapes.data", "shapes/shapes-train.txt"),
        ("shapes/shapes.data", "shapes/images/train-0003.txt"),
        ("shapes/shapes.data", "shapes/images/train-0003.jpg"),
    ],
)
def test_a_confined_process_refuses_data_outside(root, tmp_path, monkeypatch, data, moved):
    monkeypatch.setenv(CONFINE, json.dumps([str(root)]))
    open_for_training(root / data)
    replace_by_link(root / moved, tmp_path)
    with pytest.raises(HalfstepError, match=f"{moved}: it leads outside"):
        open_for_training(root / data)


def test_a_confined_process_refuses_a_solvers_net_outside(root, tmp_path, monkeypatch):
    (tmp_path / "folder-net.prototxt").write_text("layer { name: 'secret' }")
    (root / "solver.prototxt").write_text("net: '../folder-net.prototxt' base_lr: 0.1")
    monkeypatch.setenv(CONFINE, json.dumps([str(root)]))
    with pytest.raises(HalfstepError, match=r"folder-net\.prototxt: it leads outside"):
        read(root / "solver.prototxt")


def test_the_servers_processes_are_confined(browser, root, tmp_path):
    shutil.copy(root / "shapes/images/train-0000.jpg", tmp_path / "private.jpg")
    (root / "shapes/shapes-train.txt").write_text(f"{tmp_path / 'private.jpg'}\n")
    (tmp_path / "private.txt").write_text("0 0.5 0.5 0.1 0.1")
    (root / "numpy.py").write_text("raise SystemExit")
    assert "it leads outside" in text_of(browser.settled("/dataset", data="shapes/shapes.data"))
    picture = browser.get("/dataset/picture", data="shapes/shapes.data", split="train", index=0)
    assert picture.status_code == 400


def test_uploads_and_forms_are_limited(browser, root):
    (write(root / "a", records()) / "model.safetensors").touch()
    assert browser.post("/run/predict", bytes(UPLOAD_BYTES + 1), run="a").status_code == 413
    assert browser.post("/new", FORM | {"name": "x" * 100_000}).status_code == 413
