"""Real launchers. Each rank imports PyTorch anew, so most of these are slow."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from benchmarks.distributed.link import on_machines
from benchmarks.distributed.namespaces import machines, why_unavailable
from halfstep.distributed.launch import launch
from tests.distributed.test_training import records

HALFSTEP = (sys.executable, "-m", "halfstep")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def start(monkeypatch):
    """Starts a command. Its `left()` are the processes that descend from it and still run."""
    mark = uuid.uuid4().hex

    def left():
        found = {}
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                variables = dict(v.partition("=")[::2] for v in path.read_text().split("\0"))
                if variables.get("TEST_JOB") == mark:
                    found[int(path.parent.name)] = variables
        return found

    def start(*words, **variables):
        environment = {**os.environ, "TEST_JOB": mark, "OMP_NUM_THREADS": "1", **variables}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(list(map(str, words)), env=environment, **pipes)

    start.left = left
    yield start
    for process in left():
        os.kill(process, signal.SIGKILL)


@pytest.fixture
def line(digits):
    return ("train", "mlp", digits, "-p", "fp32", "--out", "run", "--json", "--iterations")


def result(process):
    out, err = process.communicate(timeout=900)
    assert process.returncode == 0, err
    return json.loads(out)


def until(condition):
    for _ in range(9000):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("it never happened")


def rank_in_training(start, rank):
    # Not a scratch file, whose name has digits even for iteration 0.
    until(lambda: any(Path("run").glob("checkpoints/0*[1-9]*.safetensors")))
    names, left = ("RANK", "PMI_RANK"), start.left()
    # Those of --nproc set their variables themselves, where /proc does not show them.
    spawned = sorted(p for p in left if "spawn_main" in Path(f"/proc/{p}/cmdline").read_text())
    if spawned:
        return spawned[rank]
    return next(p for p, its in left.items() if str(rank) in map(its.get, names))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_or_die():
    rank = os.environ["RANK"]
    Path(f"new{rank}").write_text(str(os.getpid()))
    os.rename(f"new{rank}", rank)
    while rank == "0" or not os.path.exists("0"):
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_the_launcher_reports_a_killed_rank_and_ends_the_others(capsys):
    assert launch(wait_or_die, 2) == 1
    assert capsys.readouterr().err == "Rank 1 was killed by SIGKILL, perhaps for lack of memory.\n"
    assert not Path("/proc", Path("0").read_text()).exists()


def test_nproc(start, line):
    found = result(start(*HALFSTEP, *line, 3, "--nproc", 2))
    assert (found["ranks"], found["compress"], found["metrics"]["images"]) == (2, "none", 250)
    assert not start.left()


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", ["mpiexec.mpich", "mpiexec.openmpi --allow-run-as-root --oversubscribe"]
)
def test_mpiexec(start, line, launcher):
    if not shutil.which(launcher.split()[0]):
        pytest.skip(f"{launcher.split()[0]} is not installed")
    assert result(start(*launcher.split(), "-n", 2, *HALFSTEP, *line, 3))["ranks"] == 2


@pytest.mark.slow
def test_slurms_variables(start, line):
    job = {"SLURM_NTASKS": "2", "SLURM_STEP_NODELIST": "localhost", "MASTER_PORT": f"{free_port()}"}
    first, second = (start(*HALFSTEP, *line, 3, SLURM_PROCID=rank, **job) for rank in "01")
    assert result(first)["ranks"] == 2
    assert (second.communicate(), second.returncode) == (("", ""), 0)


@pytest.mark.slow
@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_torchrun_restarts_a_job_and_the_run_goes_on(start, line, rendezvous):
    where = (f"--rdzv-backend={rendezvous}", f"--rdzv-endpoint=127.0.0.1:{free_port()}")
    words = (*where, "--local-addr=127.0.0.1", "--max-restarts=1", "-m", "halfstep", *line, 400)
    job = start(*TORCHRUN, *words, "--checkpoint-every", 10)
    os.kill(rank_in_training(start, 1), signal.SIGKILL)
    assert result(job)["iterations"] == 400
    assert records("run", "resume")[0]["iteration"] >= 10
    assert [step["iteration"] for step in records("run")] == list(range(1, 401))


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "rank"), [("nproc", 0), ("nproc", 1), ("mpiexec.mpich", 1)])
def test_a_frozen_rank_ends_the_job_and_is_not_left_behind(start, line, launcher, rank):
    words = (*HALFSTEP, *line, 10**6, "--checkpoint-every", 10, "--timeout", 20)
    if launcher != "nproc" and not shutil.which(launcher):
        pytest.skip(f"{launcher} is not installed")
    job = start(*words, "--nproc", 2) if launcher == "nproc" else start(launcher, "-n", 2, *words)
    os.kill(rank_in_training(start, rank), signal.SIGSTOP)
    assert f"error: rank {rank} has not answered for 20 s" in job.communicate(timeout=900)[1]
    assert job.returncode != 0
    until(lambda: not start.left())


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_ranks_end_with_their_launcher(start, line, number):
    job = start(*HALFSTEP, *line, 10**6, "--checkpoint-every", 10, "--nproc", 2)
    rank_in_training(start, 0)
    job.send_signal(number)
    assert "Saved a checkpoint" in job.communicate(timeout=900)[1] or number == signal.SIGKILL
    assert job.returncode == (143 if number == signal.SIGTERM else -number)
    until(lambda: not start.left())


@pytest.mark.slow
def test_a_killed_rank_of_nproc_is_one_error(start, line):
    job = start(*HALFSTEP, *line, 10**6, "--checkpoint-every", 10, "--nproc", 2)
    os.kill(rank_in_training(start, 1), signal.SIGKILL)
    said = job.communicate(timeout=900)[1]
    assert (job.returncode, said.count("error: "), "error: rank 1 has died" in said) == (1, 1, True)
    until(lambda: not start.left())


@pytest.fixture
def namespaces():
    if reason := why_unavailable():
        pytest.skip(reason)


@pytest.mark.slow
def test_two_machines_find_the_interface_between_them(namespaces, start, line):
    with machines(2, None) as ends:
        job = {"PMI_SIZE": "2", "MASTER_ADDR": ends[0].address}
        first, second = (
            start(*end.command(*HALFSTEP, *line, 3), PMI_RANK=str(rank), **job)
            for rank, end in enumerate(ends)
        )
        found = result(first)
        assert (found["ranks"], second.wait(900)) == (2, 0)
        # One kernel and one host name, and a virtual interface that claims 10 Gbit/s.
        assert (found["compress"], found["compress_reason"]) == (
            "fp16",
            "the link's speed is unknown",
        )


@pytest.mark.slow
def test_the_interface_counts_half_the_bytes_and_little_more_than_is_reported(namespaces):
    rows = on_machines(3, None, "steps", "cnn", 3)["contenders"]
    ours = rows["halfstep-fp16"]
    assert ours["bytes_counted"] <= 0.52 * rows["fp32"]["bytes_counted"]
    assert 1 < ours["bytes_counted"] / ours["bytes_reported"] < 1.06
