"""Who may use the server: holders of its token, under its own name and from its own pages."""

import ipaddress
import secrets
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from flask import Response, abort, g, request

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'self' 'unsafe-inline'; img-src 'self' data:; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    # No path or query, so no token. With `no-referrer`, forms would also hide their origin.
    "Referrer-Policy": "strict-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Gate:
    """The token lives only in this object, so no job can find it in its environment."""

    def __init__(self, host: str) -> None:
        self.token, self._host = secrets.token_urlsafe(24), host.lower()
        self._tickets: set[str] = set()

    def ticket(self) -> str:
        """A token that works once. Other users can read the command line of a browser."""
        self._tickets.add(ticket := secrets.token_urlsafe(24))
        return ticket

    def check(self) -> None:
        if not self._is_own_name(request.headers.get("Host", "")):
            abort(403, "The server does not answer to that name. Use the address that it printed.")
        origin, site = request.headers.get("Origin"), request.headers.get("Sec-Fetch-Site")
        is_link = request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
        is_foreign = origin is not None and origin.partition("://")[2] != request.headers["Host"]
        if is_foreign or (site not in (None, "none", "same-origin") and not is_link):
            abort(403, "The request came from another site's page.")
        given = request.args.get("token", "")
        with suppress(KeyError):
            self._tickets.remove(given)
            given = self.token
        g.signs_in = self._is_token(given)
        header = request.headers.get("Authorization", "").rpartition(" ")[2]
        others = header, request.cookies.get(_cookie(), "")
        if not (g.signs_in or any(map(self._is_token, others))):
            abort(401, "Open the address that the server printed, with its token.")
        g.is_admitted = True

    def seal(self, response: Response) -> Response:
        if g.get("signs_in"):
            response.set_cookie(_cookie(), self.token, httponly=True, samesite="Lax")
        response.headers.update(_HEADERS)
        return response

    def _is_token(self, text: str) -> bool:
        return secrets.compare_digest(text.encode(errors="replace"), self.token.encode())

    def _is_own_name(self, header: str) -> bool:
        """Any other name may be a site's own, pointed at this machine. A tunnel has any port."""
        try:
            name = urlsplit(f"//{header}").hostname or ""
        except ValueError:
            return False
        if "@" in header or is_loopback(self._host):
            return "@" not in header and is_loopback(name)
        own = socket.gethostname().lower()
        return name in ("localhost", self._host, own, f"{own}.local") or _address(name) is not None


def is_loopback(host: str) -> bool:
    address = _address(host)
    return host == "localhost" if address is None else address.is_loopback


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(text)
    return None


def _cookie() -> str:
    """Browsers share cookies between ports, and each server has its own token."""
    return f"halfstep-{request.environ['SERVER_PORT']}"
