"""Requests to an API server, tried again for as long as the trouble may pass."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, Self

import aiohttp
import msgspec

from trainshed.api import errors
from trainshed.api.errors import ApiError, Cause, Unavailable
from trainshed.api.objects import Json, dig
from trainshed.cluster.kubernetes.credentials import Credentials, CredentialsError

log = logging.getLogger(__name__)

JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"

_BY_CODE = {
    error.code: error
    for error in (errors.Unauthorized, errors.Forbidden, errors.NotFound, errors.Conflict, errors.Expired)
}


class Connection:
    """An async context manager. `timeout` limits each try, and `patience` the time spent trying again."""

    def __init__(self, credentials: Credentials, *, timeout: float = 30, patience: float = 30) -> None:
        self.credentials, self._timeout, self._patience = credentials, timeout, patience
        # Each watch keeps a connection, so a limit would leave writes waiting behind them.
        connector = aiohttp.TCPConnector(limit=0)
        self._session = aiohttp.ClientSession(connector=connector, headers={"Accept": JSON, "User-Agent": "trainshed"})
        self.before_write: Callable[[], None] = lambda: None
        """Called before each try at a write, which it can stop by raising."""
        self._renewal = asyncio.Lock()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        params: Mapping[str, str] | None = None,
        content_type: str = JSON,
    ) -> Json:
        """A write whose reply was lost is sent again, so it can meet itself as AlreadyExists or Conflict."""
        data = None if body is None else msgspec.json.encode(body)
        give_up, pause = time.monotonic() + self._patience, 0.1
        while True:
            if method != "GET":
                self.before_write()
            try:
                limit = aiohttp.ClientTimeout(total=self._timeout)
                async with self._open(method, path, params, limit, data, content_type) as response:
                    return msgspec.json.decode(await response.read(), type=Json)
            except Unavailable as error:
                wait = max(error.retry_after, pause) * random.uniform(1, 1.25)
                if time.monotonic() + wait > give_up:
                    raise
                log.info("%s %s: %s; trying again", method, path, error)
                await asyncio.sleep(wait)
                pause = min(2 * pause, 5)

    async def lines(
        self, path: str, params: Mapping[str, str] | None = None, *, silence: float | None = None
    ) -> AsyncIterator[bytes]:
        """The lines of a streamed reply, without their ends. Unavailable if it breaks, or is silent that long."""
        limit = aiohttp.ClientTimeout(connect=self._timeout, sock_read=silence)
        async with self._open("GET", path, params, limit) as response:
            rest = b""
            async for chunk in response.content.iter_any():
                *whole, rest = (rest + chunk).split(b"\n")
                for line in whole:
                    yield line
            if rest:
                yield rest

    @asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        params: Mapping[str, str] | None,
        limit: aiohttp.ClientTimeout,
        data: bytes | None = None,
        content_type: str = JSON,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        credentials = self.credentials
        try:
            for refused in (False, True):
                headers = await self._headers(refused) | {"Content-Type": content_type}
                async with self._session.request(
                    method,
                    credentials.server + path,
                    params=params,
                    data=data,
                    headers=headers,
                    timeout=limit,
                    ssl=credentials.ssl,
                    server_hostname=credentials.server_name,
                ) as response:
                    if response.status == 401 and not refused:
                        continue
                    if response.status >= 400:
                        raise await _refusal(response)
                    yield response
                    return
        except aiohttp.ClientConnectorCertificateError as error:
            raise errors.Unauthorized(f"cannot trust {credentials.server}: {error.certificate_error}") from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(f"cannot reach {credentials.server}: {str(error) or 'it did not answer'}") from error

    async def _headers(self, refused: bool) -> dict[str, str]:
        try:
            async with self._renewal:
                if refused or self.credentials.is_stale:
                    await asyncio.to_thread(self.credentials.refresh)
                return self.credentials.headers()
        except CredentialsError as error:
            raise errors.Unauthorized(str(error)) from error


def error_in(status: Json) -> ApiError:
    """The exception for a Kubernetes `Status`."""
    code, message = status.get("code", 500), status.get("message", "")
    if code == 429 or code >= 500:
        return Unavailable(message, dig(status, "details", "retryAfterSeconds", default=0))
    if status.get("reason") == errors.AlreadyExists.reason:
        return errors.AlreadyExists(message)
    if code == errors.Invalid.code:
        details = status.get("details") or {}
        causes = [Cause(cause.get("field", ""), cause.get("message", "")) for cause in details.get("causes", ())]
        return errors.Invalid(
            details.get("kind", "The object"), details.get("name", ""), causes or [Cause("", message)]
        )
    return _BY_CODE.get(code, errors.BadRequest)(message)


async def _refusal(response: aiohttp.ClientResponse) -> ApiError:
    text = await response.text(errors="replace")
    try:
        status = msgspec.json.decode(text, type=Json)
    except msgspec.DecodeError:  # Unknown paths, and proxies on the way, answer in plain text.
        status = {"message": text.strip()[:500] or response.reason}
    if (after := response.headers.get("Retry-After", "")).isdigit():
        status["details"] = {"retryAfterSeconds": int(after)}
    return error_in(status | {"code": response.status})
