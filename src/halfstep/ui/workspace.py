"""The folder that the server keeps to: the paths inside it, and processes confined to it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from halfstep.errors import HalfstepError
from halfstep.files import CONFINE, StrPath, outside

_UNSAFE_IN_KEY = re.compile("[%\0-\x1f\udc80-\udcff]")
"""What a browser would not send back as it got it, and the escape character."""


class OutsideError(HalfstepError):
    """A request named a path that leads out of the workspace."""


class Workspace:
    def __init__(self, root: StrPath) -> None:
        self.root = Path(os.path.realpath(root))

    def holds(self, path: StrPath) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self.root)

    def relative(self, path: StrPath) -> str:
        return os.path.relpath(path, self.root)

    def key(self, path: StrPath) -> str:
        """The name of a path in URLs and forms."""
        return _UNSAFE_IN_KEY.sub(lambda found: quote(os.fsencode(found[0])), self.relative(path))

    def path(self, key: str) -> Path:
        """The path that a key names, if it stays inside when its links are followed."""
        name = os.fsdecode(unquote_to_bytes(key.encode(errors="replace")))
        path = Path(os.path.normpath(self.root / name))
        if "\0" in name or not self.holds(path):
            raise OutsideError(str(outside(key, self.root)))
        # An absolute path may come in by a link from outside.
        return path if path.is_relative_to(self.root) else path.resolve()

    def start(self, module: str, *arguments: str, **streams: Any) -> "subprocess.Popen[bytes]":
        """Runs `python -m module` in the folder. Ctrl-C at the server does not reach it."""
        environment = os.environ | {
            CONFINE: json.dumps([str(self.root), os.path.realpath(_hub_cache())]),
            "PYTHONIOENCODING": "utf-8",
        }
        if search := environment.get("PYTHONPATH"):
            folders = map(os.path.abspath, search.split(os.pathsep))
            environment["PYTHONPATH"] = os.pathsep.join(folders)
        return subprocess.Popen(
            # -P keeps a `torch.py` that came with a data set from being imported.
            [sys.executable, "-P", "-u", "-m", module, *arguments],
            cwd=self.root,
            env=environment,
            start_new_session=True,
            **{"stdin": subprocess.DEVNULL, **streams},
        )


def _hub_cache() -> str:
    from huggingface_hub.constants import HF_HUB_CACHE

    return HF_HUB_CACHE
