"""Request bodies, read within limits."""

import json
from collections import Counter
from typing import Any

import msgspec
from aiohttp import web

from trainshed.api import manifests
from trainshed.api.errors import BadRequest
from trainshed.server.rest import protobuf
from trainshed.server.rest.replies import JSON, TooLarge, UnsupportedMediaType

LARGEST = 3 << 20
"""In bytes, of a body and of the object that a patch leaves. It is Kubernetes' own limit."""
DEEPEST = 100

YAML = "application/yaml"
PROTOBUF = "application/vnd.kubernetes.protobuf"
APPLY_PATCH = "application/apply-patch+yaml"


async def read(request: web.Request) -> bytes:
    check_size(request.content_length or 0)
    data = bytearray()
    try:
        async for chunk in request.content.iter_any():
            data += chunk
            check_size(len(data))
    except web.RequestPayloadError as error:
        raise BadRequest(f"the request's body cannot be read: {error}") from error
    return bytes(data)


def decode(data: bytes, content_type: str, validation: str = "Ignore") -> tuple[Any, list[str]]:
    """The body's value, and warnings."""
    if content_type == PROTOBUF:
        return protobuf.decode(data), []
    if content_type == APPLY_PATCH:
        # Go's clients send JSON under this name, and it is far quicker to read as such.
        content_type = JSON if data.startswith(b'{"') else YAML
    if content_type == YAML:
        return _from_yaml(data), []
    if content_type != JSON and not content_type.endswith("+json"):
        raise UnsupportedMediaType(f"a body cannot be {content_type}; set Content-Type to {JSON} or {YAML}")
    try:
        value = msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRequest(f"the request's body is not JSON: {error}") from error
    except RecursionError:
        raise _too_deep() from None
    if data.count(b"{") + data.count(b"[") >= DEEPEST:
        check_depth(value)
    unchecked = validation == "Ignore" or msgspec.json.encode(value) == data.rstrip()
    repeated = [] if unchecked else [f'duplicate field "{key}"' for key in _repeated_keys(data)]
    if repeated and validation == "Strict":
        raise BadRequest(f"{', '.join(repeated)}; give each field once")
    return value, repeated


def check_size(size: int) -> None:
    if size > LARGEST:
        raise TooLarge(f"a request or an object may be at most {LARGEST >> 20} MiB; keep large data in files")


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(DEEPEST):
        level = [
            child
            for parent in level
            if isinstance(parent, (dict, list))
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
        if not level:
            return
    raise _too_deep()


def _too_deep() -> BadRequest:
    return BadRequest(f"a document may be nested at most {DEEPEST} levels deep")


def _from_yaml(data: bytes) -> Any:
    try:
        found = manifests.values(data, "body")
    except manifests.ManifestError as error:
        raise BadRequest(str(error)) from error
    if len(found) != 1:
        raise BadRequest(f"the request's body holds {len(found)} documents; send one in each request")
    [(_, value)] = found
    check_size(len(msgspec.json.encode(value)))  # Aliases multiply it.
    return value


def _repeated_keys(data: bytes) -> list[str]:
    """msgspec keeps the last value in silence, so this takes a second reading."""
    repeated: list[str] = []

    def note(pairs: list[tuple[str, Any]]) -> None:
        if len(dict(pairs)) < len(pairs):
            repeated.extend(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)

    json.loads(data, object_pairs_hook=note, parse_int=str)
    return repeated
