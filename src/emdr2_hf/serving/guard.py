"""Who may use a server, and what every request must pass: where it comes from, the key, and a limit on its body."""

import base64
import hmac
import ipaddress
import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from emdr2_hf.core.errors import InputError

KEY_VARIABLE = "EMDR2_API_KEY"
_BODY_BYTES = 1_000_000
_RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}


@dataclass(frozen=True)
class Access:
    """A server's key, and the names that it answers to without one."""

    key: str | None
    on_loopback: bool
    names: frozenset[str]

    @classmethod
    def of(cls, host: str, allowed_hosts: Iterable[str] = ()) -> "Access":
        """For a server that listens on `host`, with the key of the environment."""
        on_loopback = _is_loopback(host)
        if isinstance(allowed_hosts, str):
            allowed_hosts = [allowed_hosts]
        names = ["localhost", host, *allowed_hosts]
        if not on_loopback:
            names.append(socket.gethostname())
        key = os.environ.get(KEY_VARIABLE, "").strip() or None
        return cls(key, on_loopback, frozenset(filter(None, map(_name_in, names))))

    @property
    def is_open_to_the_network(self) -> bool:
        return not (self.key or self.on_loopback)

    def answers_to(self, host_header: str) -> bool:
        """A foreign site can point a name of its own at this server, and so read it. It cannot do that to a number."""
        name = _name_in(host_header)
        try:
            return ipaddress.ip_address(name).is_loopback or not self.on_loopback
        except ValueError:
            return name in self.names


def _name_in(host_and_port: str) -> str:
    try:
        parts = urlsplit(f"//{host_and_port}")
    except ValueError:
        return ""
    is_bare = parts.netloc == host_and_port and "@" not in host_and_port
    return (parts.hostname or "").removesuffix(".") if is_bare else ""


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host.strip("[]") or None, 0, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot find the address of the host {host!r}: {error}") from None
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


class Guard:
    """ASGI middleware. No more of a body is read than the limit, and none without the key."""

    def __init__(self, app: ASGIApp, access: Access, body_bytes: int = _BODY_BYTES) -> None:
        self._app = app
        self._access = access
        self._body_bytes = body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        send = _with_our_headers(send)
        headers = Headers(scope=scope)
        refusal = self._stranger(scope, headers) or self._without_key(scope, headers) or self._bad_body(headers)
        if refusal:
            return await refusal(scope, receive, send)
        body = bytearray()
        more = True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > self._body_bytes:  # one that is sent in chunks states no length
                return await self._too_large()(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, receive_again, send)

    def _stranger(self, scope: Scope, headers: Headers) -> Response | None:
        if not self._access.key and not self._access.answers_to(headers.get("host", "")):
            return _refuse(403, "This server has no key, so it answers only to its own names. See --allowed-hosts.")
        # A browser adds a stored password to any site's request, but never a token.
        has_token = self._access.key and headers.get("authorization", "").lower().startswith("bearer ")
        if _is_from_another_site(headers) and not has_token and not _follows_a_link(scope, headers):
            return _refuse(403, "This server takes no requests from other sites' pages.")
        return None

    def _without_key(self, scope: Scope, headers: Headers) -> Response | None:
        key = self._access.key
        if not key or scope["path"] == "/health" or hmac.compare_digest(_given_key(headers), key.encode()):
            return None
        response = _refuse(401, "Give the API key as a Bearer token, or as the password of any user.")
        response.headers["WWW-Authenticate"] = 'Basic realm="EMDR2", charset="UTF-8"'  # a browser then asks
        return response

    def _bad_body(self, headers: Headers) -> Response | None:
        if int(headers.get("content-length", 0)) > self._body_bytes:
            return self._too_large()
        if any("multipart/" in kind.lower() for kind in headers.getlist("content-type")):
            return _refuse(415, "The body must be JSON. This server takes no files.")
        return None

    def _too_large(self) -> Response:
        return _refuse(413, f"The body is above the limit of {self._body_bytes:,} bytes.")


def is_from_our_page(headers: Headers) -> bool:
    """Whether the browser vouches for that. It does so only over HTTPS and on loopback."""
    return headers.get("sec-fetch-site") == "same-origin"


def _is_from_another_site(headers: Headers) -> bool:
    if is_from_our_page(headers):  # also behind a proxy that changes the Host
        return False
    if headers.get("sec-fetch-site", "none") != "none":
        return True
    host = headers.get("host", "").lower()
    return "origin" in headers and headers["origin"].lower() not in (f"http://{host}", f"https://{host}")


def _follows_a_link(scope: Scope, headers: Headers) -> bool:
    """A shared address must open. The other site cannot read the page, and nothing is stored for such a request."""
    return scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"


def _with_our_headers(send: Send) -> Send:
    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
        await send(message)

    return sending


def _given_key(headers: Headers) -> bytes:
    scheme, _, value = headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip() if scheme.lower() == b"bearer" else b""


def _refuse(status: int, message: str) -> Response:
    return JSONResponse({"detail": message}, status)
