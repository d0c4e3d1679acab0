"""Puts the operator together, and runs it until it is told to stop or loses its lease."""

import asyncio
import logging
import signal
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from trainshed.api import keys, kinds
from trainshed.api.configuration import Configuration
from trainshed.api.objects import Json, uid_of
from trainshed.cluster.kubernetes.cluster import Scope
from trainshed.cluster.kubernetes.connection import Connection
from trainshed.cluster.kubernetes.credentials import Credentials
from trainshed.controllers import events
from trainshed.controllers.admission import AdmissionController
from trainshed.controllers.gangs import GangController
from trainshed.controllers.pools import PoolController
from trainshed.controllers.provisioning import ProvisioningController
from trainshed.controllers.teams import BalanceController
from trainshed.operator import dashboard, endpoints, leadership, seed
from trainshed.operator.batch import BatchController, BatchIntake
from trainshed.operator.faults import FaultReporter, ScreenedIntake
from trainshed.operator.install.deployment import HEALTH_PORT, REPORT_PORT
from trainshed.operator.install.documents import NAME
from trainshed.operator.screen import GANG_KINDS, SCREENED_KINDS, ScreenedCluster
from trainshed.operator.site import START_TIMEOUT, Equipment, KubernetesSite
from trainshed.server.dashboard import passes
from trainshed.server.dashboard.routes import application
from trainshed.server.metrics import Metrics
from trainshed.server.reports import REPORT_PATH, public_files

log = logging.getLogger(__name__)

SERVICE_URL = f"https://{NAME}.{keys.SYSTEM_NAMESPACE}.svc:{REPORT_PORT}"

_SCOPES: tuple[kinds.Kind | Scope, ...] = (
    *(kinds.NAMESPACE, kinds.NODE, kinds.POD, kinds.PRIORITY_CLASS, kinds.WORKLOAD, *SCREENED_KINDS),
    Scope(kinds.BATCH_JOB, labels=keys.QUEUE_NAME),
    Scope(kinds.EVENT, fields=f"source={events.COMPONENT}"),
)
_NEEDED = (kinds.WORKLOAD, kinds.CLUSTER_QUEUE, kinds.LOCAL_QUEUE, kinds.RESOURCE_FLAVOR)
_CRD_TRIES = 5
"""A second apart. CRDs that were applied a moment ago are not served yet."""


class CannotOperate(Exception):
    """The message names the cause and the fix."""


@dataclass(frozen=True)
class Options:
    configuration: Configuration
    in_cluster: bool
    checkpoints: Json | None
    """The source of a volume."""
    report_url: str | None
    """Scheme, host and port by which pods reach this process, if they can."""
    pool_programs: Path | None = None
    """The folder of the programs that pools may run."""


async def operate(credentials: Credentials, options: Options, on_ready: Callable[[str], None]) -> None:
    """Running jobs go on after this returns."""
    stop = asyncio.Event()
    for signum in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signum, stop.set)
    # A renewal that hangs must leave time for another try.
    async with Connection(credentials) as connection, Connection(credentials, timeout=5, patience=0) as urgent:
        lease = leadership.Leadership(urgent)
        connection.before_write = lease.check
        await _first_of(stop.wait(), _Operator(connection, lease, options, on_ready).run())
        await lease.release()


class _Operator:
    def __init__(
        self, connection: Connection, lease: leadership.Leadership, options: Options, on_ready: Callable[[str], None]
    ) -> None:
        self._cluster = ScreenedCluster(connection, _SCOPES)
        self._lease, self._options, self._on_ready = lease, options, on_ready
        self._is_ready = False
        self._admission: AdmissionController | None = None

    async def run(self) -> None:
        cluster, options = self._cluster, self._options
        async with AsyncExitStack() as stack:
            probes, host = endpoints.probes(lambda: self._is_ready), None if options.in_cluster else "127.0.0.1"
            probes.router.add_get("/metrics", Metrics(cluster).handle)
            await self._listen(stack, endpoints.serving(probes, host, HEALTH_PORT), "/healthz and /readyz")
            await self._survey()
            await seed.make_home(cluster)
            equipment = Equipment(options.checkpoints, await self._take_reports(stack))
            self._is_ready = True

            def on_standby(leader: str) -> None:
                self._on_ready(f"standing by, while {leader} leads")

            await _first_of(self._lease.acquire(on_standby), cluster.run())
            await _first_of(self._lease.keep(), self._lead(equipment))

    async def _survey(self) -> None:
        """Read everything afresh, and see that we may act on it."""
        cluster = self._cluster
        if cause := await leadership.rival(cluster.connection):
            raise CannotOperate(cause)
        for _ in range(_CRD_TRIES):
            await cluster.sync()
            if not (missing := [kind.name for kind in _NEEDED if kind not in cluster.served]):
                return
            await asyncio.sleep(1)
        fix = "install them with `trainshed manifests --crds | kubectl apply -f -`"
        raise CannotOperate(f"the cluster has no CRDs for {', '.join(missing)}; {fix}")

    async def _take_reports(self, stack: AsyncExitStack) -> dict[str, bytes] | None:
        url = self._options.report_url
        if url is None:
            log.warning("with no --report-url, jobs cannot report, and are stopped by SIGTERM instead of notice")
            return None
        address = urlsplit(url)
        credentials = await seed.credentials_for(self._cluster, address.hostname or "")
        port = REPORT_PORT if self._options.in_cluster else address.port or 443
        app = endpoints.reports(self._cluster)
        app.add_subapp(passes.ROOT, application(await dashboard.backend(self._cluster, self._explainer)))
        server = endpoints.serving(app, None, port, credentials.tls)
        await self._listen(stack, server, "jobs' reports")
        return public_files(credentials, url + REPORT_PATH)

    def _explainer(self) -> AdmissionController:
        """A standby makes one too, when the dashboard first asks. It is never run, and so decides nothing."""
        if self._admission is None:
            cluster = self._cluster
            self._admission = AdmissionController(cluster, self._options.configuration, events.Recorder(cluster))
        return self._admission

    async def _listen(self, stack: AsyncExitStack, server: AbstractAsyncContextManager[None], what: str) -> None:
        try:
            await stack.enter_async_context(server)
        except OSError as error:
            if self._options.in_cluster:
                raise CannotOperate(f"cannot serve {what}: {error}") from error
            log.warning("this process does not serve %s: %s", what, error)

    def _provisioning(self, admission: AdmissionController, recorder: events.Recorder) -> ProvisioningController:
        cluster, programs = self._cluster, self._options.pool_programs
        # Kubernetes has no other name for a cluster that is both unique and lasting.
        system = cluster.get(kinds.NAMESPACE, "kube-system")
        assert system is not None
        return ProvisioningController(
            cluster, admission.scale, recorder, identity=uid_of(system), fetch=cluster.fetch, programs=programs
        )

    async def _lead(self, equipment: Equipment) -> None:
        cluster, configuration = self._cluster, self._options.configuration
        await self._survey()  # A standby's cache may be behind its predecessor's last writes.
        await seed.seed(cluster, configuration, checkpoints=equipment.checkpoints is not None)
        pods_ready = configuration.wait_for_pods_ready
        site = KubernetesSite(cluster, equipment, pods_ready.timeout_seconds if pods_ready else START_TIMEOUT)
        recorder = events.Recorder(cluster)
        admission = self._admission = AdmissionController(cluster, configuration, recorder)
        loops = (
            *(cluster, recorder, FaultReporter(cluster, recorder), PoolController(cluster), BalanceController(cluster)),
            *(admission, self._provisioning(admission, recorder)),
            *(ScreenedIntake(cluster, recorder), GangController(cluster, site, recorder, kinds=GANG_KINDS)),
            *(BatchIntake(cluster, recorder), BatchController(cluster, site, recorder)),
        )
        self._on_ready(f"leading, on {len(cluster.all(kinds.NODE))} nodes at {cluster.connection.credentials.server}")
        await _first_of(*(loop.run() for loop in loops))


async def _first_of(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Run them until one ends, and raise what it raised. The others have ended too by then."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
