"""The figures that queues report."""

from trainshed.scheduler.queues import ClusterQueue, LocalQueue
from trainshed.scheduler.quota import PRESENT, Usage
from trainshed.scheduler.reasons import Inactivity, QueueInactive
from trainshed.scheduler.reports import Changes, ClusterQueueStatus, LocalQueueStatus
from trainshed.scheduler.specs import StopPolicy
from trainshed.scheduler.state import State


def of_cluster_queue(queue: ClusterQueue) -> ClusterQueueStatus:
    usage = _every_cell(queue, queue.books[PRESENT])
    return ClusterQueueStatus(
        inactive=queue.inactive,
        pending=sum(local.pending for local in queue.locals if local.spec.stop_policy is StopPolicy.NONE),
        admitted=len(queue.holders) - len(queue.promised),
        usage=usage,
        borrowed={cell: max(0, v - queue.quota.get(cell, 0)) if queue.parent else 0 for cell, v in usage.items()},
        weighted_share=queue.weighted_share(),
    )


def of_local_queue(local: LocalQueue, queue: ClusterQueue) -> LocalQueueStatus:
    inactive = None
    if local.spec.stop_policy is not StopPolicy.NONE:
        inactive = QueueInactive(local.spec.name, True, Inactivity.STOPPED)
    elif not queue.exists:
        inactive = QueueInactive(local.spec.name, True, Inactivity.CLUSTER_QUEUE_MISSING, (queue.name,))
    elif queue.inactive:
        inactive = QueueInactive(local.spec.name, True, Inactivity.CLUSTER_QUEUE_INACTIVE)
    usage = _every_cell(queue, local.usage)
    return LocalQueueStatus(inactive, local.pending, local.admitted, usage, local.history.consumed())


def _every_cell(queue: ClusterQueue, usage: Usage) -> Usage:
    return dict.fromkeys(queue.listed, 0) | {cell: amount for cell, amount in usage.items() if amount}


def take_changes(state: State) -> Changes:
    cohorts = state.changed_cohorts | {cohort.name for queue in state.changed_queues for cohort in queue.path[1:]}
    changes = Changes(
        cluster_queues=tuple(sorted(queue.name for queue in state.changed_queues if queue.exists)),
        local_queues=tuple(sorted(local.key for local in state.changed_locals if local.queue)),
        cohorts=tuple(sorted(cohorts & state.hierarchy.cohort_specs.keys())),
    )
    state.changed_queues, state.changed_locals, state.changed_cohorts = set(), set(), set()
    return changes
