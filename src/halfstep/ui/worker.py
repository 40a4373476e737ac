"""An object that lives in a process of its own, confined to the workspace.

Reading a data set or loading a model then neither stalls the server nor can crash it.
"""

import os
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Hashable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

from halfstep.errors import HalfstepError
from halfstep.ui.workspace import Workspace

Served = TypeVar("Served")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_IDLE_SECONDS = 600
_ENDED = "The process that read it has ended, perhaps for lack of memory. Try again."


class Worker(Generic[Served]):
    def __init__(self, workspace: Workspace, kind: Callable[[str], Served], path: str) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            streams = {"stdin": theirs.fileno(), "stdout": subprocess.DEVNULL}
            self._process = workspace.start(__name__, **streams)
        self._connection.send((kind, path))
        self._lock, self._is_ready, self._problem = threading.Lock(), False, ""
        self.used = time.monotonic()

    def is_ready(self, patience: float | None) -> bool:
        """Raises the error with which the object could not be made."""
        self.used = time.monotonic()
        if not self._is_ready and self._lock.acquire(timeout=-1 if patience is None else patience):
            try:
                if not self._is_ready and self._connection.poll(patience):
                    self._problem, _ = self._receive()
                    self._is_ready = True
            finally:
                self._lock.release()
        if self._problem:
            raise HalfstepError(self._problem)
        return self._is_ready

    def call(
        self,
        method: Callable[Concatenate[Served, Arguments], Result],
        *arguments: Arguments.args,
        **named: Arguments.kwargs,
    ) -> Result:
        self.is_ready(None)
        with self._lock:
            problem, result = self._receive((method, arguments, named))
        if problem:
            raise HalfstepError(problem)
        return cast(Result, result)

    def has_crashed(self) -> bool:
        return self._process.poll() is not None and self._is_ready and not self._problem

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _receive(self, request: object = None) -> tuple[str, Any]:
        try:
            if request:
                self._connection.send(request)
            return cast(tuple[str, Any], self._connection.recv())
        except (EOFError, OSError):
            return _ENDED, None


class Workers(Generic[Served]):
    """One for each of the paths that were last used."""

    def __init__(self, workspace: Workspace, kind: Callable[[str], Served], most: int) -> None:
        self._workspace, self._kind, self._most = workspace, kind, most
        self._workers: dict[str, tuple[Hashable, Worker[Served]]] = {}
        self._lock = threading.Lock()

    def get(self, path: str, version: Hashable = None) -> Worker[Served]:
        with self._lock:
            known, worker = self._workers.pop(path, (None, None))
            if worker and (known != version or worker.has_crashed()):
                worker.close()
                worker = None
            worker = worker or Worker(self._workspace, self._kind, path)
            self._workers[path] = version, worker
            for oldest in list(self._workers)[: -self._most]:
                self._workers.pop(oldest)[1].close()
            return worker

    def close(self, path: str | None = None, idle: bool = False) -> None:
        """That of `path`, those that are `idle`, or all."""
        with self._lock:
            for each, (_, worker) in list(self._workers.items()):
                is_in_use = idle and time.monotonic() - worker.used < _IDLE_SECONDS
                if path in (None, each) and not is_in_use:
                    self._workers.pop(each)[1].close()


def _attempt(work: Callable[..., Any], *arguments: Any, **named: Any) -> tuple[str, Any]:
    try:
        return "", work(*arguments, **named)
    except HalfstepError as error:
        return str(error), None
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {error}", None


def _serve(connection: Connection) -> None:
    """Until the server closes its end, or dies."""
    problem, served = _attempt(*connection.recv())
    connection.send((problem, None))
    while not problem:
        method, arguments, named = connection.recv()
        connection.send(_attempt(method, served, *arguments, **named))


if __name__ == "__main__":
    with suppress(EOFError, OSError):
        _serve(Connection(sys.stdin.fileno()))
    os._exit(0)  # An orderly exit aborts if a thread is still in OpenCV.
