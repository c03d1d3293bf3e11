"""What stands in front of every request: the login, and a policy that keeps the browser off the internet."""

import base64
import binascii
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'self'"


class Guard:
    """HTTP Basic with any user name. A cookie then admits the WebSocket, to which some browsers send no password."""

    def __init__(self, app: ASGIApp, password: str | None, port: int) -> None:
        self._app, self._password = app, password
        self._cookie, self._token = f"fabricscope_{port}", secrets.token_urlsafe(32)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["Content-Security-Policy"] = POLICY
                if self._password:
                    headers.append("Set-Cookie", f"{self._cookie}={self._token}; Path=/; HttpOnly; SameSite=Strict")
                    headers["Cache-Control"] = "private, no-cache"
            await send(message)

        if scope["type"] == "lifespan" or self._admits(HTTPConnection(scope)):
            await self._app(scope, receive, send_with_headers)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            challenge = {"WWW-Authenticate": 'Basic realm="fabricscope", charset="UTF-8"'}
            await PlainTextResponse("Log in with any name and the dashboard's password.", 401, challenge)(
                scope, receive, send
            )

    def _admits(self, request: HTTPConnection) -> bool:
        if not self._password or secrets.compare_digest(
            request.cookies.get(self._cookie, "").encode(), self._token.encode()
        ):
            return True
        scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
        try:
            given = base64.b64decode(encoded.encode()).partition(b":")[2]
        except binascii.Error:
            return False
        return scheme.lower() == "basic" and secrets.compare_digest(given, self._password.encode())
