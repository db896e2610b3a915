"""Errors in OpenAI's shape, and the checks that come before a request's body is read."""

from secrets import compare_digest
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tidehorn_client.client import MAX_AUDIO_BYTES
from tidehorn_client.errors import ServerError

STATUSES = {"INVALID_ARGUMENT": 400, "NOT_FOUND": 404, "UNAVAILABLE": 503}
MAX_JSON_BYTES = 16 << 20


class Problem(HTTPException):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message)
        self.param, self.code = param, code

    @classmethod
    def of(cls, error: Exception) -> "Problem":
        if isinstance(error, Problem):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail)
        if isinstance(error, RequestValidationError):
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"][1:]))
            return cls(400, f"{param}: {first['msg']}".removeprefix(": "), param or None)
        if isinstance(error, UnicodeError):
            return cls(400, "the request has text that is not valid Unicode")
        return cls(STATUSES.get(error.status, 500) if isinstance(error, ServerError) else 500, str(error))

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status_code < 500 else "server_error"
        message, param = (text and text.encode(errors="replace").decode() for text in (self.detail, self.param))
        return {"error": {"message": message, "type": kind, "param": param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status_code)


def explain_errors(app: FastAPI) -> None:
    def handle(request: Request, error: Exception) -> JSONResponse:
        return Problem.of(error).response()

    for kind in HTTPException, RequestValidationError, ServerError, UnicodeError:
        app.add_exception_handler(kind, handle)


class Doorman:
    """Checks the key, and stops reading a body that grows too large."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self.app, self.expected = app, api_key and f"Bearer {api_key}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith("/v1/"):
            return await self.app(scope, receive, send)
        given = Headers(scope=scope).get("authorization", "").encode("latin-1")
        if self.expected and not compare_digest(given, self.expected):
            return await Problem(401, "the API key is missing or wrong", code="invalid_api_key").response()(
                scope, receive, send
            )
        limit, size = MAX_AUDIO_BYTES + (1 << 20) if "/audio/" in scope["path"] else MAX_JSON_BYTES, 0

        async def counting() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > limit:
                raise Problem(413, f"the request is larger than {limit >> 20} MiB")
            return message

        await self.app(scope, counting, send)
