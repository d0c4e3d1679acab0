"""The scheduler's evictions as status: who displaced the job, under which rule, and why it was chosen."""

from typing import NamedTuple, assert_never

from trainshed.api.objects import Json
from trainshed.scheduler import effects
from trainshed.scheduler.effects import Cause, Choice, Rule
from trainshed.scheduler.specs import Policy
from trainshed.translate import status, words
from trainshed.translate.setup import Setup
from trainshed.translate.waits import Speaker

_CHOICES = {
    Choice.ONLY_CANDIDATE: "no other job could have been stopped in its place",
    Choice.FREES_ENOUGH: "stopping other jobs would not have freed the right room",
    Choice.BORROWING: "jobs on borrowed quota go first",
    Choice.HIGHEST_SHARE: "its queue was borrowing the largest share",
    Choice.LOWEST_PRIORITY: "it had the lowest priority",
    Choice.NEWEST: "it started last among jobs of its priority",
    Choice.LEAST_LOSS: "stopping it lost the least work since the last checkpoints",
    Choice.TIE: "it lost a tie with a job of the same priority and start time",
}


class Eviction(NamedTuple):
    """Worded when it is decided: the preemptor may be gone by the time that it is written."""

    cause: Cause | None
    """None if the scheduler did not decide it."""
    reason: str
    message: str

    def onto(self, workload: Json, now: float) -> Json:
        if isinstance(self.cause, effects.Preempted):
            return status.preempted(workload, self.cause.preemptor, self.cause.rule.value, self.message, now)
        if isinstance(self.cause, effects.OutOfTime):
            return status.deactivating(workload, self.reason, self.message, now)
        return status.evicted(workload, self.reason, self.message, now)


def eviction(cause: Cause, victim: Speaker) -> Eviction:
    match cause:
        case effects.Preempted():
            who = f"Displaced by {victim.name(cause.preemptor)}: {rule(cause, victim.queue, victim.setup)}."
            return Eviction(cause, status.PREEMPTED, f"{who} This job was chosen because {_CHOICES[cause.choice]}.")
        case effects.Drained(queue, local):
            reason = status.LOCAL_QUEUE_STOPPED if local else status.CLUSTER_QUEUE_STOPPED
            return Eviction(cause, reason, f"{'LocalQueue' if local else 'Queue'} {queue} is being drained.")
        case effects.Disabled(node, device):
            what = f"Node {node}" if device is None else f"GPU {device} of node {node}"
            return Eviction(cause, status.NODE_FAILURES, f"{what} was disabled.")
        case effects.Deactivated():
            message = "It was put on hold." if victim.spec.placed else "It was deactivated."
            return Eviction(cause, status.DEACTIVATED, message)
        case effects.OutOfTime(limit):
            return Eviction(cause, status.TIMED_OUT, words.out_of_time(limit))
        case effects.Reclaimed(pool, node):
            return Eviction(
                cause, status.PREEMPTED, f"Its machine {node}, of pool {pool}, was reclaimed or has stopped."
            )
    assert_never(cause)


def rule(cause: effects.Preempted, victim_queue: str, setup: Setup) -> str:
    theirs = cause.preemptor_queue
    queue = setup.cluster_queue(theirs)
    if cause.rule is Rule.IN_QUEUE and queue and queue.policy is Policy.FAIR_SHARE:
        return f"pool {theirs} is taking GPUs from jobs above their fair share, for one below it"
    what = words.listed(dict.fromkeys(words.plural(cell.resource) for cell in cause.cells)) or "room"
    return {
        Rule.IN_QUEUE: f"it ranks higher in queue {theirs}",
        Rule.RECLAIM: f"queue {theirs} is taking back {what} that queue {victim_queue} borrowed",
        Rule.RECLAIM_WHILE_BORROWING: f"it has a higher priority, and queue {victim_queue} is borrowing {what}",
        Rule.BACKFILL: f"it has waited longer in queue {theirs}, and the room had been reserved for it",
        Rule.FAIR_SHARING: f"queue {victim_queue} has more than its fair share of {what}, and queue {theirs} less",
    }[cause.rule]
