"""Grows and shrinks pools: lists a pool's machines, asks the scheduler, records the answer, and then acts on it."""

import asyncio
import base64
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from trainshed.api import keys
from trainshed.api.errors import ApiError, Forbidden
from trainshed.api.kinds import NODE, RESOURCE_POOL, SECRET
from trainshed.api.models.provisioner import Provisioner, ProvisionerStatus
from trainshed.api.objects import (
    Json,
    dig,
    is_deleting,
    name_of,
    with_condition,
    with_metadata,
    with_status,
    without_condition,
)
from trainshed.cluster.interface import Change, Cluster, Key
from trainshed.controllers.events import Recorder
from trainshed.controllers.machines import LISTING_LAG, Census, Listing, power_of
from trainshed.controllers.work import WorkQueue
from trainshed.providers import Owner, Power, ProviderError, Supplier
from trainshed.scheduler.fleets import Fleet, Machine, Scaling, Stage
from trainshed.translate import fleets, pools, words
from trainshed.translate.fleets import PROVISIONING

PERIOD = 5.0
"""Seconds between two looks at a pool. It is also how long a closed node has for pods that were on their way."""
AT_ONCE = 8
"""Launches of one pool that may be under way together."""
FINALIZER = "trainshed.dev/machines"

_OWN_SECRETS = "trainshed-reports-"
_NEWS = {
    Stage.CLOSED: ("Closed", "is idle, and takes no new work"),
    Stage.LOST: ("Lost", "has stopped answering"),
    Stage.RECLAIMED: ("Reclaimed", "is being taken back by the cloud"),
    Stage.ENDING: ("Ending", "is being ended"),
}


class ProvisioningController:
    def __init__(
        self,
        cluster: Cluster,
        scale: Callable[[Fleet], Scaling],
        recorder: Recorder,
        *,
        identity: str,
        fetch: Callable[[Key], Awaitable[Json | None]],
        programs: Path | None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """`identity` tells this cluster's machines from another's in one account. `fetch` reads Secrets."""
        self._cluster, self._scale, self._recorder, self._clock = cluster, scale, recorder, clock
        self._identity, self._fetch, self._programs = identity, fetch, programs
        self._census = Census(cluster)
        self._suppliers: dict[str, Supplier] = {}
        self._began, self._last_launch = self._now(), dict[str, int]()
        self._queue = WorkQueue(self.reconcile)
        cluster.subscribe(RESOURCE_POOL, self._on_pool)

    async def run(self) -> None:
        await self._queue.run()

    def _on_pool(self, change: Change) -> None:
        old, new = change.old, change.obj
        if old is None or old.get("spec") != new.get("spec") or is_deleting(old) != is_deleting(new):
            self._queue.add(name_of(new))

    async def reconcile(self, name: str) -> None:
        """One round for one pool."""
        pool = pools.readable(filter(None, [self._cluster.get(RESOURCE_POOL, name)])).get(name)
        if pool is None:  # Gone, or so faulty that only an edit can help, which brings us back.
            self._suppliers.pop(name, None)
            self._last_launch.pop(name, None)
            return
        try:
            await self._tend(pool)
        except Forbidden as error:  # Nothing is launched before the pool's finalizer is on.
            self._queue.add_after(name, PERIOD)
            fix = "Install with `trainshed manifests --elastic-pools`"
            await self._halt(pool, "Forbidden", f"The operator may not manage machines: {error}. {fix}.")

    async def _tend(self, pool: Json) -> None:
        name = name_of(pool)
        settings, status = fleets.settings_of(pool), fleets.status_of(pool)
        has_moved = status.location != (settings and settings.location)
        if has_moved and status.machines:
            await self._strand(pool, f"has {words.count(len(status.machines), 'machine')}", "until they have ended")
        elif has_moved and status.requested:
            await self._look_back(pool, status)
        elif settings is None:
            await self._let_go(pool)
        elif await self._hold(pool):
            self._queue.add_after(name, PERIOD)
            fleet = fleets.fleet(pool, settings)
            if status.location != settings.location:
                await self._record(pool, settings, fleet, ())  # Jobs are accepted from here on.
            await self._round(pool, settings, fleet, status.requested or [])

    async def _round(self, pool: Json, settings: Provisioner, before: Fleet, requested: Sequence[str]) -> None:
        may_lag = self._may_lag(pool)
        try:
            supplier = await self._supplier(pool, settings)
            listing = await supplier.list()
        except ProviderError as error:
            if is_deleting(pool) and not (before.machines or requested):  # Nothing of its own can be out there.
                await self._let_go(pool)
                return
            failed = before.failed(f"cannot list the machines: {error}", self._now())
            await self._record(pool, settings, failed, requested, before)
            return
        await self._set_taints(before)  # If the last round was cut short, a reopened node would look useless.
        scaling = self._scale(self._census.observe(await self._sweep(before, listing), listing, self._now()))
        fleet, names = scaling.fleet, [name for name in requested if name not in listing]
        # Short enough for a label and a host name, with a provider's prefix.
        names += [
            f"{name_of(pool)[:24].rstrip('-')}-{secrets.token_hex(4)}" for _ in range(scaling.launch - len(names))
        ]
        await self._record(pool, settings, fleet, names, before)
        await self._set_taints(fleet)
        await self._end(pool, supplier, fleet, listing)
        await self._launch(pool, supplier, fleet, names, scaling.launch)
        if is_deleting(pool) and not fleet.machines and not (names and may_lag):
            await self._let_go(pool)

    async def _look_back(self, pool: Json, status: ProvisionerStatus) -> None:
        """A launch that seemed to fail may have made a machine. The old settings are known only until a restart."""
        if supplier := self._suppliers.get(name_of(pool)):
            self._queue.add_after(name_of(pool), PERIOD)
            may_lag, before = self._may_lag(pool), fleets.fleet(pool, supplier.settings)
            with suppress(ProviderError):
                fleet = self._census.observe(before, await supplier.list(), self._now())
                if fleet.machines or not may_lag:
                    unseen = (status.requested or []) if may_lag else []
                    await self._record(pool, supplier.settings, fleet, unseen, before)
                    return
        advice = f"and then change it again, if this lasts over {LISTING_LAG}s"
        await self._strand(pool, "may have a machine from a launch that seemed to fail", advice)

    def _may_lag(self, pool: Json) -> bool:
        """Whether a listing made now could leave out a machine that was asked for."""
        return self._now() < self._last_launch.get(name_of(pool), self._began) + LISTING_LAG

    async def _sweep(self, fleet: Fleet, listing: Listing) -> Fleet:
        """Forget the machines that have ended, once their nodes are deleted."""
        left = []
        for machine in fleet.machines:
            if machine.stage is not Stage.ENDING or power_of(listing, machine.name) not in (None, Power.ENDED):
                left.append(machine)
            elif node := self._census.node_of(machine.name):
                await self._cluster.delete(NODE, node)
        return replace(fleet, machines=tuple(left))

    async def _set_taints(self, fleet: Fleet) -> None:
        for machine in fleet.machines:
            if node := self._census.node_of(machine.name):
                closed = machine.stage in (Stage.CLOSED, Stage.RECLAIMED, Stage.ENDING)
                await self._cluster.modify(NODE, node, _closed if closed else _opened)

    async def _end(self, pool: Json, supplier: Supplier, fleet: Fleet, listing: Listing) -> None:
        async def end(machine: Machine) -> None:
            try:
                for instance in listing.get(machine.name, ()):
                    if instance.power is not Power.ENDED:
                        await supplier.end(instance)
            except ProviderError as error:
                self._recorder.record(pool, "EndFailed", f"Cannot end machine {machine.name}: {error}", warning=True)

        await asyncio.gather(*(end(machine) for machine in fleet.machines if machine.stage is Stage.ENDING))

    async def _launch(self, pool: Json, supplier: Supplier, fleet: Fleet, names: list[str], count: int) -> None:
        """A name whose launch failed stays on record, because the failure may only have been the reply's."""
        before, settings = fleet, supplier.settings

        async def launch(name: str, script: str) -> None:
            nonlocal fleet
            try:
                await supplier.launch(name, fleet.spec.labels, script)
            finally:
                self._last_launch[name_of(pool)] = self._now()
            fleet = replace(fleet, machines=(*fleet.machines, Machine(name, self._now())))
            names.remove(name)
            self._recorder.record(pool, "Launched", f"Machine {name} was launched")

        if not count:
            return
        try:
            script = await self._script(settings)
            for done in range(0, count, AT_ONCE):
                batch = names[: min(AT_ONCE, count - done)]
                outcomes = await asyncio.gather(*(launch(name, script) for name in batch), return_exceptions=True)
                for error in filter(None, outcomes):
                    raise error
        except ProviderError as error:
            fleet = fleet.failed(str(error), self._now())
        await self._record(pool, settings, fleet, names, replace(before, machines=fleet.machines))

    async def _record(
        self, pool: Json, settings: Provisioner, fleet: Fleet, requested: Sequence[str], before: Fleet | None = None
    ) -> None:
        status, failure = fleets.status(pool, settings, fleet, requested), fleet.failure
        reason, message = ("Failing", failure.error) if failure else ("Active", "Machines are launched as needed")

        def edit(latest: Json) -> Json:
            latest = with_status(latest, provisioner=status)
            return with_condition(latest, PROVISIONING, failure is None, reason, message, self._clock())

        await self._cluster.modify(RESOURCE_POOL, pool, edit, status=True)
        if before:
            self._announce(pool, before, fleet)

    def _announce(self, pool: Json, before: Fleet, fleet: Fleet) -> None:
        if fleet.failure and fleet.failure != before.failure:
            self._recorder.record(pool, "LaunchFailed", fleet.failure.error, warning=True)
        stages = {machine.name: machine.stage for machine in before.machines}
        for machine in fleet.machines:
            was = stages.pop(machine.name, None)
            if was is machine.stage:
                continue
            news = {
                None: ("Found", "was found again"),
                Stage.STARTING: ("Joined", f"has joined as node {machine.node}"),
                Stage.CLOSED: ("Reopened", "is needed after all"),
            }.get(was)
            if news := _NEWS.get(machine.stage, news):
                self._recorder.record(pool, news[0], f"Machine {machine.name} {news[1]}")
        for name in stages:
            self._recorder.record(pool, "Ended", f"Machine {name} has ended")

    async def _hold(self, pool: Json) -> bool:
        """Whether the pool is sure to outlast its machines."""

        def edit(latest: Json) -> Json | None:
            finalizers = dig(latest, "metadata", "finalizers", default=[])
            if FINALIZER in finalizers:
                return latest
            return None if is_deleting(latest) else with_metadata(latest, finalizers=[*finalizers, FINALIZER])

        return await self._cluster.modify(RESOURCE_POOL, pool, edit) is not None

    async def _let_go(self, pool: Json) -> None:
        def without_status(latest: Json) -> Json:
            return with_status(without_condition(latest, PROVISIONING), provisioner=None)

        def without_finalizer(latest: Json) -> Json:
            return with_metadata(latest, finalizers=[f for f in latest["metadata"]["finalizers"] if f != FINALIZER])

        if FINALIZER in dig(pool, "metadata", "finalizers", default=()):
            await self._cluster.modify(RESOURCE_POOL, pool, without_status, status=True)
            await self._cluster.modify(RESOURCE_POOL, pool, without_finalizer)

    async def _strand(self, pool: Json, holding: str, advice: str) -> None:
        where = f"in {fleets.status_of(pool).location}, where its provisioner no longer points"
        await self._halt(pool, "MachinesElsewhere", f"The pool {holding} {where}. Put the provisioner back {advice}.")

    async def _halt(self, pool: Json, reason: str, message: str) -> None:
        def edit(latest: Json) -> Json:
            return with_condition(latest, PROVISIONING, False, reason, message, self._clock())

        await self._cluster.modify(RESOURCE_POOL, pool, edit, status=True)

    async def _supplier(self, pool: Json, settings: Provisioner) -> Supplier:
        name = name_of(pool)
        credentials = await self._secret(settings.credentials.name) if settings.credentials else None
        known = self._suppliers.get(name)
        if known is None or (known.settings, known.credentials) != (settings, credentials):
            self._suppliers[name] = Supplier(settings, Owner(self._identity, name), credentials, self._programs)
        return self._suppliers[name]

    async def _script(self, settings: Provisioner) -> str:
        if (source := settings.startup_script) is None:
            return ""
        with suppress(KeyError):
            return (await self._secret(source.name))[source.key]
        raise ProviderError(f"Secret {source.name} has no key {source.key}; add it, or correct startupScript")

    async def _secret(self, name: str) -> Mapping[str, str]:
        if name.startswith(_OWN_SECRETS):
            raise ProviderError(f"Secret {name} is the operator's own; name another")
        try:
            secret = await self._fetch(Key(SECRET, keys.SYSTEM_NAMESPACE, name))
        except ApiError as error:
            raise ProviderError(f"cannot read Secret {name}: {error}") from None
        if secret is None:
            raise ProviderError(f"there is no Secret {name} in namespace {keys.SYSTEM_NAMESPACE}; create it")
        try:
            return {key: base64.b64decode(value).decode() for key, value in dig(secret, "data", default={}).items()}
        except UnicodeDecodeError:
            raise ProviderError(f"Secret {name} must hold only UTF-8 text") from None

    def _now(self) -> int:
        return int(self._clock())


def _opened(node: Json) -> Json | None:
    taints = dig(node, "spec", "taints", default=[])
    others = [taint for taint in taints if taint["key"] != keys.CLOSED]
    return node | {"spec": node["spec"] | {"taints": others}} if others != taints else None


def _closed(node: Json) -> Json | None:
    taints, taint = dig(node, "spec", "taints", default=[]), {"key": keys.CLOSED, "effect": "NoSchedule"}
    return None if taint in taints else node | {"spec": node.get("spec", {}) | {"taints": [*taints, taint]}}
