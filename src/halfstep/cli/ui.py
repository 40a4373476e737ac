"""`halfstep ui`"""

from importlib.util import find_spec
from pathlib import Path

import click

from halfstep.cli import options
from halfstep.errors import HalfstepError

_NEEDED = ("flask", "psutil", "waitress", "torch", "huggingface_hub")


@click.command("ui")
@click.argument("folder", default=".", type=click.Path(True, file_okay=False, path_type=Path))
@options.whole(
    "--port", type=click.IntRange(0, 65535), help="0 for any.  [default: 8016, or a free one]"
)
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="The address to listen on.")
@options.switch("--no-browser", help="Only print the address.")
def command(folder: Path, port: int | None, host: str, no_browser: bool) -> None:
    """Look at data, train and try models in a browser.

    It reads and writes only under FOLDER, by default the working folder. Runs go to FOLDER/runs.
    """
    if not find_spec("fcntl"):
        raise HalfstepError("`halfstep ui` needs POSIX file locks. On Windows, run it in WSL.")
    if missing := [name for name in _NEEDED if not find_spec(name)]:
        raise HalfstepError(
            "`halfstep ui` needs the extra `ui`. Install it with `pip install '.[ui]'` in "
            f"Halfstep's folder, or with `pip install {' '.join(missing)}`."
        )
    from halfstep.ui.server import serve

    serve(folder, host, port, browser=not no_browser)
