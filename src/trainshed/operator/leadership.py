"""Only one scheduler may act on a cluster: one of our replicas, and none of them beside Kueue or Trainer."""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NoReturn

from trainshed.api import keys
from trainshed.api.errors import AlreadyExists, ApiError, Conflict, NotFound, Unavailable
from trainshed.api.kinds import Kind
from trainshed.api.objects import Json, dig, name_of, namespace_of, seconds_of
from trainshed.cluster.kubernetes.connection import Connection

log = logging.getLogger(__name__)

LEASE = Kind("Lease", "leases", "coordination.k8s.io")
NAME = "trainshed"

DURATION = 30
"""Seconds without a renewal after which another replica takes over."""
TENURE = 20.0
"""Seconds for which a renewal lets us act. The rest of the duration is for writes under way to land."""
RENEW_EVERY, RETRY_EVERY = 5.0, 1.0

_RIVALS = {
    "c1f6bfd2.kueue.x-k8s.io": "Kueue",
    "trainer.kubeflow.org": "Kubeflow Trainer",
}
"""By the name of the Lease that each holds while it runs."""


class Deposed(Unavailable):
    """The cluster is no longer ours to write to."""


async def rival(connection: Connection) -> str | None:
    """Why we must not act here, if another controller of the same objects is alive."""
    for name, product in _RIVALS.items():
        found = await connection.request("GET", LEASE.path(), params={"fieldSelector": f"metadata.name={name}"})
        for lease in found["items"]:
            holder, renewed = dig(lease, "spec", "holderIdentity"), dig(lease, "spec", "renewTime")
            lasts = dig(lease, "spec", "leaseDurationSeconds", default=0)
            if holder and renewed and seconds_of(renewed) + lasts > time.time():
                return (
                    f"{product}'s controller is running here: {holder} holds the Lease {namespace_of(lease)}/"
                    f"{name_of(lease)}. Both would act on the same objects. Remove its Deployment and its webhook "
                    "configurations, and keep its CRDs"
                )
    return None


class Leadership:
    """Replicas time a lease on their own clocks, from when they saw it change, so their clocks need not agree."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._path = LEASE.path(keys.SYSTEM_NAMESPACE, NAME)
        self._acts_until: float | None = None

    def check(self) -> None:
        """Before each write. A process that was frozen can wake up deposed, with writes ready to go."""
        if self._acts_until is not None and time.monotonic() > self._acts_until:
            raise Deposed(f"the Lease {keys.SYSTEM_NAMESPACE}/{NAME} could not be renewed in time")

    async def acquire(self, on_standby: Callable[[str], None]) -> None:
        seen, since, leader = None, 0.0, None
        while True:
            try:
                lease = await self._read()
                if lease["spec"] != seen:
                    seen, since = lease["spec"], time.monotonic()
                holder = lease["spec"].get("holderIdentity")
                lapsed = time.monotonic() > since + lease["spec"].get("leaseDurationSeconds", DURATION)
                if holder in (None, "", self._identity) or lapsed:
                    await self._take(lease)
                    return
                if leader != holder:
                    on_standby(leader := holder)
            except AlreadyExists, Conflict:
                pass  # Another replica was quicker.
            except Unavailable as error:
                log.warning("could not read the Lease: %s", error)
            await asyncio.sleep(RETRY_EVERY)

    async def keep(self) -> NoReturn:
        """Raises Deposed when the lease is lost."""
        pause = RENEW_EVERY
        while True:
            await asyncio.sleep(pause)
            self.check()
            try:
                lease = await self._read()
                holder = lease["spec"].get("holderIdentity")
                if holder == self._identity:
                    await self._take(lease)
            except ApiError as error:
                log.warning("could not renew the Lease: %s", error)
                pause = RETRY_EVERY
                continue
            if holder != self._identity:
                self._acts_until = 0
                raise Deposed(f"the Lease {keys.SYSTEM_NAMESPACE}/{NAME} has passed to {holder or 'nobody'}")
            pause = RENEW_EVERY

    async def release(self) -> None:
        """Spare the next leader the wait. Nothing of ours may be acting any more."""
        with suppress(ApiError):
            lease = await self._read()
            if lease["spec"].get("holderIdentity") == self._identity:
                await self._connection.request("PUT", self._path, lease | {"spec": {}})

    async def _read(self) -> Json:
        try:
            return await self._connection.request("GET", self._path)
        except NotFound:
            return {"apiVersion": LEASE.api_version, "kind": LEASE.name, "metadata": {"name": NAME}, "spec": {}}

    async def _take(self, lease: Json) -> None:
        asked = time.monotonic()
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        held = lease | {"spec": {"holderIdentity": self._identity, "leaseDurationSeconds": DURATION, "renewTime": now}}
        if "uid" in lease["metadata"]:
            await self._connection.request("PUT", self._path, held)
        else:
            await self._connection.request("POST", LEASE.path(keys.SYSTEM_NAMESPACE), held)
        self._acts_until = asked + TENURE
