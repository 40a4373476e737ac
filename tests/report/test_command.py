from pathlib import Path

import pytest

from tests.report.logs import FIXTURE, records, write


def test_a_folder_of_runs_is_compared_against_its_fp32_run(cli):
    write(Path("runs/a"), records("bf16", seconds=0.05))
    write(Path("runs/b"), records("fp32"))
    result = cli("report", "runs", "runs/a/log.jsonl", "--json").json
    assert [(run["name"], run["score"]) for run in result["runs"]] == [("a", 0.9), ("b", 0.9)]
    (comparison,) = result["comparisons"]
    assert (comparison["baseline"], comparison["speed"]["figure"]) == ("b", pytest.approx(2))
    assert comparison["speed"]["headline"] in Path(result["report"]).read_text()


def test_runs_of_one_name_are_told_apart(cli):
    folders = [write(Path(name, "run"), records()) for name in ("old", "new")]
    assert "new/run against old/run" in cli("report", *folders).out


def test_a_version_1_log_gives_a_whole_page(cli):
    finished = cli("report", FIXTURE, "-o", "page.html")
    assert (finished.code, finished.err) == (0, "")
    page = Path("page.html").read_text()
    for section in ("curves", "map", "ranges", "repairs", "time", "samples", "snapshots"):
        assert f'<section id="{section}">' in page
    assert "Bytes sent" not in page


def test_the_network_is_shown_when_the_log_has_it(cli):
    log = [
        record | {"sent": 2_000_000, "network": 0.025} if record["event"] == "step" else record
        for record in records(ranks=2, compress="fp16")
    ]
    page = Path(cli("report", write(Path("run"), log), "--json").json["report"]).read_text()
    for text in ("Bytes sent", "Network wait", "sent 40 MB, 2 MB a step", "0.5 s, 2"):
        assert text in page


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere"], "nowhere: cannot read it"),
        (["empty"], "no log.jsonl in it"),
        (["notes.txt"], "expected the first record"),
        (["run", "-o", "run/log.jsonl"], "ends in .html"),
        (["run", "-o", "notes.txt/page.html"], "cannot write it"),
    ],
)
def test_a_mistake_gets_one_message(cli, words, message):
    write(Path("run"), records())
    Path("empty").mkdir()
    Path("notes.txt").write_text("notes\n")
    refused = cli("report", *words)
    assert (refused.code, refused.out, refused.err.count("\n")) == (2, "", 1)
    assert message in refused.err
