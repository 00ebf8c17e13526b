"""What every request must pass, whichever route it is for: the key, and the limits on its body."""

import base64
import hmac
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

BODY_BYTES = 1_000_000
_TOO_LARGE = f"The body is above the limit of {BODY_BYTES:,} bytes."


class Guard:
    """ASGI middleware. No more of a body is read than the limit, and none without the key."""

    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self._app, self._key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if refusal := self._refusal(scope["path"], Headers(scope=scope)):
            return await refusal(scope, receive, send)
        body, more = bytearray(), True
        while more:
            if (message := await receive())["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > BODY_BYTES:  # one that is sent in chunks states no length
                return await _refuse(413, _TOO_LARGE)(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, again, send)

    def _refusal(self, path: str, headers: Headers) -> Response | None:
        if self._key and path != "/health" and not hmac.compare_digest(_given_key(headers), self._key.encode()):
            response = _refuse(401, "Give the API key as a Bearer token, or as the password of any user.")
            response.headers["WWW-Authenticate"] = 'Basic realm="EMDR2", charset="UTF-8"'  # a browser then asks
            return response
        if int(headers.get("content-length", 0)) > BODY_BYTES:
            return _refuse(413, _TOO_LARGE)
        if any("multipart/" in kind.lower() for kind in headers.getlist("content-type")):
            return _refuse(415, "The body must be JSON. This server takes no files.")
        return None


def _given_key(headers: Headers) -> bytes:
    scheme, _, value = headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip() if scheme.lower() == b"bearer" else b""


def _refuse(status: int, message: str) -> Response:
    return JSONResponse({"detail": message}, status)
