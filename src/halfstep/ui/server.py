"""Listens, announces the address, and keeps the queue going until Ctrl-C."""

import logging
import socket
import threading
import time
import webbrowser
from contextlib import suppress
from pathlib import Path

import waitress

from halfstep.console import note, show
from halfstep.errors import HalfstepError, warn
from halfstep.signals import terminating_gently
from halfstep.ui.access import Gate, is_loopback
from halfstep.ui.app import create_app
from halfstep.ui.site import UPLOAD_BYTES, Site
from halfstep.ui.workspace import Workspace

PORT = 8016
_WHILE_WAITING, _WHILE_IDLE = 0.5, 3.0
"""Seconds between looks at the queue, to which another server may have added."""


def serve(folder: Path, host: str, port: int | None, browser: bool) -> None:
    site, gate, listener = Site(Workspace(folder)), Gate(host), _listen(host, port)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    server = waitress.create_server(
        create_app(site, gate),
        sockets=[listener],
        threads=12,
        ident="Halfstep",
        max_request_body_size=UPLOAD_BYTES + 1,
        # Bodies stay in memory. Beyond these sizes they would go to the system's temporary folder.
        inbuf_overflow=2 * UPLOAD_BYTES,
        outbuf_overflow=2 * UPLOAD_BYTES,
    )
    name = socket.gethostname() if host in ("0.0.0.0", "::") else host
    address = f"http://{f'[{name}]' if ':' in name else name}:{listener.getsockname()[1]}/?token="
    if not is_loopback(host):
        warn("other machines can reach this server, and nothing is encrypted. Prefer `ssh -L`.")
    note(f"Serving {site.workspace.root}. Ctrl-C stops the server, and not its jobs. Open:")
    show(address + gate.token, style="bold")
    threading.Thread(target=_keep_going, args=(site,), daemon=True).start()
    if browser:
        link = address + gate.ticket()
        threading.Thread(target=webbrowser.open, args=(link,), daemon=True).start()
    try:
        with terminating_gently():
            server.run()
    finally:
        site.close()
    note("Stopped. A run that was training goes on, and the queue waits for the next server.")


def _listen(host: str, port: int | None) -> socket.socket:
    """Without a port, the usual one or else any."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if port is None:
        with suppress(OSError):
            return socket.create_server((host, PORT), family=family)
    try:
        return socket.create_server((host, port or 0), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise HalfstepError(
            f"cannot listen on {host}, port {port or PORT} ({reason}). Choose another --port or "
            "--host."
        ) from None


def _keep_going(site: Site) -> None:
    site.catalog.contents()
    while True:
        site.queue.changed.clear()
        try:
            is_waiting = site.queue.advance()
        except (HalfstepError, OSError) as error:
            warn(f"the queue cannot go on: {error}")
            time.sleep(_WHILE_IDLE)
            continue
        site.close(idle=True)
        site.queue.changed.wait(_WHILE_WAITING if is_waiting else _WHILE_IDLE)
