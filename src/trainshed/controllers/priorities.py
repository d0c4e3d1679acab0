"""A WorkloadPriorityClass's value follows it into the unfinished Workloads that name it."""

from trainshed.api.kinds import WORKLOAD, WORKLOAD_PRIORITY_CLASS
from trainshed.api.objects import Json, dig, name_of, true_condition
from trainshed.cluster.interface import Change, Cluster, Key
from trainshed.controllers.work import WorkQueue
from trainshed.translate import status


class PriorityController:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._queue = WorkQueue(self._reconcile)
        cluster.subscribe(WORKLOAD_PRIORITY_CLASS, self._on_class)

    async def run(self) -> None:
        await self._queue.run()

    def _on_class(self, change: Change) -> None:
        value = change.obj.get("value")
        if change.deleted or value == (change.old or {}).get("value"):
            return
        for workload in self._cluster.at_hand(WORKLOAD):
            if _class_of(workload) == name_of(change.obj) and workload["spec"].get("priority") != value:
                self._queue.add(Key.of(WORKLOAD, workload))

    async def _reconcile(self, key: Key) -> None:
        if workload := self._cluster.get(WORKLOAD, key.name, key.namespace):
            await self._cluster.modify(WORKLOAD, workload, self._revalued)

    def _revalued(self, workload: Json) -> Json | None:
        priority_class = self._cluster.get(WORKLOAD_PRIORITY_CLASS, _class_of(workload))
        if priority_class is None or true_condition(workload, status.FINISHED):
            return None
        return workload | {"spec": workload["spec"] | {"priority": priority_class["value"]}}


def _class_of(workload: Json) -> str:
    reference = dig(workload, "spec", "priorityClassRef", default={})
    return str(reference.get("name", "")) if reference.get("kind") == WORKLOAD_PRIORITY_CLASS.name else ""
