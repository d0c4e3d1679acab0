"""A pod's `log` subresource."""

import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Protocol

from aiohttp import web

from trainshed.api.errors import BadRequest
from trainshed.api.objects import Json, annotations_of, dig, name_of, seconds_of
from trainshed.server.rest.calls import Call
from trainshed.server.rest.replies import stream


class Logs(Protocol):
    def __call__(
        self,
        pod: Json,
        container: str,
        *,
        follow: bool,
        tail_lines: int | None,
        since: float | None,
        timestamps: bool,
        limit_bytes: int | None,
    ) -> AsyncIterator[bytes]:
        """A container's output. `since` is in seconds since the epoch."""


async def serve_log(call: Call, pod: Json, logs: Logs) -> web.StreamResponse:
    if call.flag("previous"):
        raise BadRequest("a container never restarts here: each attempt has pods of its own. Try `trainshed logs JOB`")
    chunks = logs(
        pod,
        _container(pod, call.option("container")),
        follow=call.flag("follow"),
        tail_lines=call.number("tailLines"),
        since=_since(call),
        timestamps=call.flag("timestamps"),
        limit_bytes=call.number("limitBytes"),
    )
    response = await stream(call.request, "text/plain")
    with suppress(ConnectionError):
        async for chunk in chunks:
            await response.write(chunk)
    return response


def _container(pod: Json, name: str) -> str:
    main, init = ([c["name"] for c in dig(pod, "spec", part, default=())] for part in ("containers", "initContainers"))
    name = name or annotations_of(pod).get("kubectl.kubernetes.io/default-container", main[0] if len(main) == 1 else "")
    if name not in main + init:
        problem = f"container {name} is not valid" if name else "a container name must be specified"
        raise BadRequest(f"{problem} for pod {name_of(pod)}; choose one of: {', '.join(main + init)}")
    return name


def _since(call: Call) -> float | None:
    seconds, moment = call.number("sinceSeconds"), call.option("sinceTime")
    if seconds is not None and moment:
        raise BadRequest("give sinceSeconds or sinceTime, not both")
    if seconds is not None:
        return time.time() - seconds
    try:
        return seconds_of(moment) if moment else None
    except ValueError, OverflowError:
        raise BadRequest(f'sinceTime must be a time such as 2030-01-31T12:00:00Z, and not "{moment}"') from None
