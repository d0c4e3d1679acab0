"""Steps of a Workload's life that need no scheduler: finishing a deactivation, and the wait for pods to be ready."""

import contextlib
from collections.abc import Callable

from trainshed.api import duration
from trainshed.api.configuration import WaitForPodsReady
from trainshed.api.kinds import WORKLOAD
from trainshed.api.objects import Json, condition, is_deleting, seconds_of, true_condition
from trainshed.cluster.interface import Change, Cluster, Key
from trainshed.controllers.events import Recorder
from trainshed.controllers.queues import IN_USE, finalizers_of, with_protection
from trainshed.controllers.work import WorkQueue
from trainshed.translate import status, workloads
from trainshed.translate.setup import UNREADABLE


class Watchdog:
    def __init__(
        self, cluster: Cluster, pods_ready: WaitForPodsReady | None, recorder: Recorder, clock: Callable[[], float]
    ) -> None:
        self._cluster, self._pods_ready, self._recorder, self._clock = cluster, pods_ready, recorder, clock
        self._queue = WorkQueue(self._reconcile)
        cluster.subscribe(WORKLOAD, self._on_workload)

    async def run(self) -> None:
        await self._queue.run()

    def _on_workload(self, change: Change) -> None:
        workload = change.obj
        with contextlib.suppress(*UNREADABLE):  # The admission controller reports it.
            due = true_condition(workload, status.DEACTIVATION_TARGET) or self._deadline(workload)
            if not change.deleted and (due or _is_abandoned(workload)):
                self._queue.add(Key.of(WORKLOAD, workload))

    async def _reconcile(self, key: Key) -> None:
        workload, modify = self._cluster.get(WORKLOAD, key.name, key.namespace), self._cluster.modify
        if workload is None:
            return
        if _is_abandoned(workload):
            await modify(WORKLOAD, workload, lambda latest: with_protection(latest, False))
        elif true_condition(workload, status.DEACTIVATION_TARGET):
            await modify(WORKLOAD, workload, lambda latest: latest | {"spec": latest["spec"] | {"active": False}})
            await modify(WORKLOAD, workload, lambda w: status.without(w, status.DEACTIVATION_TARGET), status=True)
        elif (deadline := self._deadline(workload)) and deadline[0] > self._clock():
            self._queue.add_after(key, deadline[0] - self._clock())
        elif deadline and (written := await modify(WORKLOAD, workload, self._timed_out, status=True)):
            reason, message = status.eviction_reason(written), status.message_of(written, status.EVICTED)
            self._recorder.record(written, f"EvictedDueTo{reason}", message, warning=True)

    def _deadline(self, workload: Json) -> tuple[float, str] | None:
        """By when its pods must be ready, and what it waits for. Our own jobs have their controller for this."""
        if self._pods_ready is None or not workloads.awaits_pods(workload) or status.eviction_reason(workload):
            return None
        admitted, ready = status.since(workload, status.ADMITTED) or 0, condition(workload, status.PODS_READY)
        if ready is None or ready.get("reason") != "WaitForRecovery":
            return admitted + self._pods_ready.timeout_seconds, "WaitForStart"
        patience = self._pods_ready.recovery_timeout_seconds
        return (
            (max(seconds_of(ready["lastTransitionTime"]), admitted) + patience, ready["reason"]) if patience else None
        )

    def _timed_out(self, workload: Json) -> Json | None:
        now, deadline = self._clock(), self._deadline(workload)
        if self._pods_ready is None or deadline is None or deadline[0] > now:
            return None
        strategy, count = self._pods_ready.requeuing_strategy, status.requeue_count(workload)
        if strategy.backoff_limit_count is not None and count >= strategy.backoff_limit_count:
            message = f"Its pods were not ready in time, and it has used all {count} of its requeues."
            return status.deactivating(workload, status.REQUEUED_TOO_OFTEN, message, now)
        pause = min(strategy.backoff_base_seconds * 2 ** min(count, 32), strategy.backoff_max_seconds)
        message = f"Its pods were not ready in time. It queues again after {duration.render(pause)}."
        workload = status.evicted(workload, status.PODS_READY_TIMEOUT, message, now, cause=deadline[1])
        return status.backed_off(workload, now + pause)


def _is_abandoned(workload: Json) -> bool:
    """Deleted, with Kueue's finalizer on it and no owner left to take that off."""
    owned = workload["metadata"].get("ownerReferences")
    return is_deleting(workload) and not owned and IN_USE in finalizers_of(workload)
