"""Answers as clients expect them: JSON, warnings in headers, and every refusal as a `Status`."""

from collections.abc import Sequence
from typing import Any

import msgspec
from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from trainshed.api.errors import ApiError

JSON = "application/json"

# Python's http.client gives up at 100 headers, and aiohttp's client at a line of 8,190 bytes.
_MOST_WARNINGS = 30
_LONGEST_WARNING = 700


class MethodNotAllowed(ApiError):
    code, reason = 405, "MethodNotAllowed"


class TooLarge(ApiError):
    code, reason = 413, "RequestEntityTooLarge"


class UnsupportedMediaType(ApiError):
    code, reason = 415, "UnsupportedMediaType"


class TooManyRequests(ApiError):
    code, reason = 429, "TooManyRequests"


def reply(body: Any, *, code: int = 200, warnings: Sequence[str] = ()) -> web.Response:
    response = web.Response(body=msgspec.json.encode(body), status=code, content_type=JSON)
    shown = list(dict.fromkeys(warnings))
    if len(shown) > _MOST_WARNINGS:
        shown[_MOST_WARNINGS:] = [f"and {len(shown) - _MOST_WARNINGS} more warnings"]
    for warning in shown:
        response.headers.add(hdrs.WARNING, f"299 - {_quoted(warning)}")
    return response


async def stream(request: web.Request, content_type: str) -> web.StreamResponse:
    """Start an answer that is sent piece by piece. A write waits while the client is not reading."""
    response = web.StreamResponse(headers={hdrs.CONTENT_TYPE: content_type, "X-Content-Type-Options": "nosniff"})
    await response.prepare(request)
    return response


@web.middleware
async def errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return reply(error.status(), code=error.code)
    except web.HTTPClientError as error:
        status = ApiError(f"{request.method} {request.path}: {error.text}").status()
        return reply(status | {"code": error.status, "reason": error.reason.replace(" ", "")}, code=error.status)


def _quoted(text: str) -> str:
    """A header's quoted string. The text may be a user's, so nothing in it can end the string or the line."""
    if len(text) > _LONGEST_WARNING:
        text = text[:_LONGEST_WARNING] + "..."
    printable = "".join(character if character.isprintable() else " " for character in text)
    return '"' + printable.replace("\\", "\\\\").replace('"', '\\"') + '"'
