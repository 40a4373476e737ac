"""The manual's commands and examples run, and its links lead somewhere."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import torch

import halfstep
from benchmarks import manual
from benchmarks.records import RESULTS
from tests.cli.conftest import cli
from tests.docs import stage

__all__ = ["cli"]

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SHORTENED = {"--iterations": "3", "--epochs": "1"}
_RECIPES = ("import lightning", "from accelerate", "from ultralytics")
TESTED_ELSEWHERE = {
    "halfstep demo": "tests/bench/test_demo.py",
    "halfstep ui": "tests/ui/test_chromium.py",
    "from transformers": "tests/engine/test_resnet50.py",
    **dict.fromkeys(_RECIPES, "tests/integrations/test_recipes.py"),
    "tensorboard ": "tests/report/test_live.py",
    **dict.fromkeys(("torchrun ", "mpiexec ", "srun "), "tests/distributed/test_launchers.py"),
}
"""What needs minutes, a download or a server, by how it starts."""

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stage")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        stage.build(folder)
    return folder


@each_page
@pytest.mark.filterwarnings("ignore::halfstep.HalfstepWarning", "ignore:.*found in sys.modules")
def test_the_examples_run(page, staged, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(shutil.copytree(staged, tmp_path / "stage"))
    monkeypatch.setattr("halfstep.presets.hub._from_hub", lambda _: (Path(stage.BACKBONE), None))
    variables = stage.variables()
    for language, text in BLOCK.findall(page.read_text()):
        if language == "sh":
            for line in text.replace("\\\n", "").splitlines():
                if (words := shlex.split(line, comments=True)) and not is_tested_elsewhere(line):
                    run_command(words, cli, monkeypatch)
        elif language == "python" and not is_tested_elsewhere(text):
            code = text if torch.cuda.is_available() else text.replace('"cuda"', '"cpu"')
            code = re.sub(r"\bepochs=\d+", "epochs=1", code)
            exec(compile(code, page.name, "exec"), variables)
        elif language == "toml":
            Path("example.toml").write_text(text)
            halfstep.compile(variables["net"], "example.toml")
        elif language == "json":
            json.loads(text)


def is_tested_elsewhere(text):
    return any(
        text.startswith(start) and (ROOT / test).exists()
        for start, test in TESTED_ELSEWHERE.items()
    )


def run_command(words, cli, monkeypatch):
    while re.match(r"[A-Z_]+=", words[0]):
        words = words[1:]
    match words:
        case ["halfstep", *arguments, "<", file]:
            finished = cli(*arguments, stdin=Path(file).read_text())
            assert finished.code == 0, (words, finished.err)
        case ["halfstep", *arguments]:
            finished = cli(*shortened(arguments))
            assert finished.code == 0, (words, finished.err)
        case ["make", *targets]:
            subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True)
        case ["pip", "install", *wanted]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            extras = re.findall(r"[\[,](\w+)", " ".join(wanted))
            assert set(extras) <= set(project["optional-dependencies"])
        case ["python" | "python3", "-m", module, *arguments]:
            # A benchmark takes minutes, so it only has to know its flags.
            monkeypatch.setattr("sys.argv", [module, *arguments])
            monkeypatch.setattr("argparse.ArgumentParser.parse_args", parse_and_stop)
            with pytest.raises(Parsed):
                runpy.run_module(module, run_name="__main__")
        case _:
            pytest.fail(f"no way to run {shlex.join(words)}")


def shortened(arguments):
    if arguments[0] == "train" and not set(SHORTENED) & set(arguments):
        arguments = [*arguments, "--iterations", SHORTENED["--iterations"]]
    return [
        SHORTENED.get(flag, word) for flag, word in zip(["", *arguments], arguments, strict=False)
    ]


class Parsed(BaseException):
    pass


def parse_and_stop(parser, arguments=None):
    assert parser.parse_known_args(arguments)[1] == []
    raise Parsed


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\(((?!https?:)[^)]+)\)", BLOCK.sub("", page.read_text())):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles
            ], link


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []


def test_the_figures_are_those_of_the_records():
    assert [path.name for path, text in manual.files().items() if path.read_text() != text] == []


def test_every_record_can_be_printed_in_full(monkeypatch, capsys):
    for name in manual.TABLES.keys() & {path.stem for path in RESULTS.glob("*.json")}:
        monkeypatch.setattr("sys.argv", ["manual", name])
        manual.main()
        assert "| --- |" in capsys.readouterr().out, name


def test_nothing_says_to_install_halfstep_by_its_name():
    """That name on PyPI is not ours."""
    by_name = re.compile(r"(install|add) +(-\S+ +)*\\?['\"]?halfstep(?![/\w]|(\[.*\])? *@)")
    files = [*PAGES, *ROOT.glob("src/**/*.py"), *ROOT.glob("examples/*.py")]
    assert by_name.search("pip install -U 'halfstep[onnx]'")
    assert [path.name for path in files if by_name.search(path.read_text())] == []
