"""One machine cannot grow. A pool's provisioner is accepted, so that a cluster's manifests apply, and marked idle."""

import time

from trainshed.api.kinds import RESOURCE_POOL
from trainshed.api.objects import Json, condition, dig, name_of, with_condition, without_condition
from trainshed.cluster.interface import Cluster
from trainshed.controllers.work import WorkQueue
from trainshed.translate.fleets import PROVISIONING


class DormancyReporter:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._queue = WorkQueue(self._reconcile)
        cluster.subscribe(RESOURCE_POOL, lambda change: self._queue.add(name_of(change.obj)))

    async def run(self) -> None:
        await self._queue.run()

    async def _reconcile(self, name: str) -> None:
        if pool := self._cluster.get(RESOURCE_POOL, name):
            await self._cluster.modify(RESOURCE_POOL, pool, _marked, status=True)


def _marked(pool: Json) -> Json | None:
    if dig(pool, "spec", "provisioner"):
        message = "The embedded server launches no machines. The provisioner works under Kubernetes."
        return with_condition(pool, PROVISIONING, False, "Inactive", message, time.time())
    return without_condition(pool, PROVISIONING) if condition(pool, PROVISIONING) else None
