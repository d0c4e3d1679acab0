"""A gang's life, as a pure function from what can be seen to its record.

    Queued -> Starting -> Running -> Stopping -> Succeeded, Failed or Cancelled
      ^ |                               |
      | Held <--------------------------+  preempted, held, withdrawn, or failed with a retry left
      +---------------------------------+

One attempt is one admission. Its ending is recorded before any pod is told to stop, and it is closed only when
every pod has ended. So a crash between two steps leaves a record from which the next step follows.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from trainshed import jobs
from trainshed.api import duration, keys
from trainshed.api.objects import Json, annotations_of, dig, is_deleting, labels_of, name_of, seconds_of, true_condition
from trainshed.api.placement import placement_of
from trainshed.api.pods import container_statuses, has_ended
from trainshed.api.record import Attempt, Ending, Outcome, Record, State, record_of
from trainshed.controllers import stalls
from trainshed.jobs import Assessment, Failed, Gang, Retry
from trainshed.translate import status

LONGEST_BACKOFF = 60.0

_FINAL_STATES = {Outcome.SUCCEEDED: State.SUCCEEDED, Outcome.CANCELLED: State.CANCELLED}
_SHUT_DOWN = "Terminated"
_NODE_AT_FAULT = (_SHUT_DOWN, "NodeShutdown", "UnexpectedAdmissionError", "NodeAffinity", "OutOf")
"""How pod status reasons begin: the machine is shutting down, or could not give the pod what was planned."""
_YUNIKORN_GAVE_UP = "ResourceReservationTimeout"


@dataclass(frozen=True)
class Scene:
    workload: Json
    gang: Gang | None
    """None if the job is gone, or has a `fault`."""
    fault: str
    planned: list[Json]
    """The pods that the current attempt has or will have."""
    pods: dict[str, Json]
    """Those of them that exist, by name."""
    now: float
    lost: Collection[str] = ()
    """Nodes that the current attempt needs, and that no longer answer."""
    start_by: Mapping[str, float] = field(default_factory=dict)
    """For each pod that is waiting to start, when to give up on it."""
    watched_since: float = 0
    """When this controller started."""

    @cached_property
    def assessment(self) -> Assessment | None:
        return jobs.assess(self.gang, self.planned, self.pods) if self.gang and self.planned else None


def advance(record: Record, scene: Scene) -> Record:
    """The record after one step. An attempt that this opens has yet to be given its ports."""
    if attempt := record.current:
        attempt = _advance_attempt(record, attempt, scene)
        record = replace(record, attempts=(*record.attempts[:-1], attempt))
        if attempt.ended and attempt.ending and attempt.ending.final:
            record = replace(record, result=attempt.ending)
    if not record.result and not record.current:
        if result := _ordered_end(scene) or _start_timeout(record, scene):
            record = replace(record, result=result)
        elif admission := unused_admission(record, scene.workload):
            record = replace(record, attempts=(*record.attempts, _new_attempt(len(record.attempts), admission, scene)))
    if record.result and not record.state.is_final and scene.gang and scene.gang.ttl is not None:
        record = replace(record, expires=scene.now + scene.gang.ttl)
    return replace(record, state=_state(record, scene))


def next_deadline(record: Record, scene: Scene) -> float | None:
    """When the passing of time alone will change the record."""
    if scene.gang is None or record.result:
        return None
    if (attempt := record.current) and not attempt.ending and scene.gang.deadline:
        return attempt.started + scene.gang.deadline
    if not record.attempts and scene.gang.start_timeout:
        return seconds_of(scene.workload["metadata"]["creationTimestamp"]) + scene.gang.start_timeout
    return None


def backoff(record: Record) -> float:
    """How long to wait before the next attempt: not at all after one mishap, and longer after each in a row."""
    mishaps = 0
    for attempt in reversed(record.attempts):
        brief = attempt.ending is not None and attempt.ending.at - attempt.started < LONGEST_BACKOFF
        if not (brief and attempt.ending and attempt.ending.pod):
            break
        mishaps += 1
    return stalls.backoff(record) or (min(2.0 ** min(mishaps - 2, 10), LONGEST_BACKOFF) if mishaps > 1 else 0.0)


def refused(record: Record, cause: str, scene: Scene) -> Record:
    """The record once the cluster has refused to create a part of the current attempt."""
    ending = stalls.ending(record, name_of(scene.planned[0]), cause, (), scene.now)
    attempts = (*record.attempts[:-1], replace(record.attempts[-1], ending=ending))
    return replace(record, attempts=attempts, state=State.STOPPING)


def gets_notice(attempt: Attempt) -> bool:
    """Whether the job is asked to stop, rather than signalled. A gang that has lost a rank cannot save."""
    ending = attempt.ending
    return attempt.listens and ending is not None and not ending.pod and ending.outcome is not Outcome.SUCCEEDED


def _new_attempt(number: int, admission: str, scene: Scene) -> Attempt:
    granted = scene.workload["status"]["admission"]
    return Attempt(number, admission, scene.now, granted["clusterQueue"], status.gpus_in(granted))


def _advance_attempt(record: Record, attempt: Attempt, scene: Scene) -> Attempt:
    attempt = replace(attempt, pods=max(attempt.pods, len(scene.pods)))
    ending = attempt.ending or _verdict(record, attempt, scene) or _interruption(record, scene) or _stall(record, scene)
    # The ranks that are left usually die of a lost node well before the cluster knows that it is lost.
    if scene.lost and (ending is None or (ending.outcome is Outcome.FAILED and ending.pod)):
        ending = _node_loss(scene)
    if ending is None or not all(map(has_ended, scene.pods.values())):
        return replace(attempt, ending=ending)
    # With all pods ended, two things may have come to light: a rank that failed before the one that was noticed,
    # and a job that finished by itself before any signal reached it.
    verdict = _verdict(record, attempt, scene)
    if verdict and verdict.outcome is Outcome.SUCCEEDED and not ending.pod:
        ending = verdict
    elif verdict and verdict.outcome is ending.outcome is Outcome.FAILED and ending.exit_code and verdict.exit_code:
        # Kubernetes gives whole seconds, so a pod that we stopped can tie with the one that failed.
        was_stopped = dig(scene.pods[verdict.pod], "status", "reason") == "DeadlineExceeded"
        ending = ending if was_stopped else replace(verdict, at=ending.at)
    return replace(attempt, ending=ending, ended=_gone_at(attempt, scene))


def _gone_at(attempt: Attempt, scene: Scene) -> float:
    """Now, unless its pods ended while nobody watched.

    Their own times are the worse guide: a node's clock may be wrong, and a container's children may outlive it.
    """
    exits = [
        dig(container, "state", "terminated", "finishedAt")
        for pod in scene.pods.values()
        for container in container_statuses(pod)
        if "waiting" not in container.get("state", {}) or dig(pod, "status", "reason") != _SHUT_DOWN
    ]
    if not (exits and all(exits)) or len(scene.pods) < attempt.pods:
        return scene.now
    last = max(attempt.started, max(map(seconds_of, exits)) + 1)  # Kubernetes rounds down to the second.
    return last if last < scene.watched_since else scene.now


def _verdict(record: Record, attempt: Attempt, scene: Scene) -> Ending | None:
    """What the pods themselves say."""
    if scene.gang is None or scene.assessment is None:
        return None
    verdict = scene.assessment.verdict
    deleted = next(filter(is_deleting, scene.pods.values()), None)
    if deleted is None and len(scene.pods) < attempt.pods:
        deleted = next(pod for pod in scene.planned if name_of(pod) not in scene.pods)
    if deleted:
        verdict = Failed(deleted, None, "", Retry.COUNTED)
    if verdict is None:
        return None
    if not isinstance(verdict, Failed):
        return Ending(Outcome.SUCCEEDED, scene.now, final=True, exit_code=0)
    pod, cause = verdict.pod, dig(verdict.pod, "status", "reason")
    rank = int(labels_of(pod)[keys.RANK])
    taken = true_condition(pod, "DisruptionTarget") if deleted else None
    if taken:
        what = f"was taken from its node: {taken.get('message') or taken.get('reason')}"
    elif deleted:
        what = "was deleted"
    elif _ran_out_of_memory(pod):
        what = "ran out of memory and was killed; ask for more, as with `trainshed run --memory`"
    elif explained := dig(pod, "status", "message"):
        what = f"{'was lost' if cause == 'Lost' else 'could not run'}: {explained}"
    elif cause == _SHUT_DOWN:
        what = "was stopped from outside, as at a shutdown"
    else:
        what = "failed" if verdict.exit_code is None else f"exited with code {verdict.exit_code}"
        what += f" ({cause})" if cause else ""
    ending = Ending(Outcome.FAILED, scene.now, f"rank {rank} {what}", verdict.reason, rank=rank, pod=name_of(pod))
    if taken or (cause or "").startswith((*_NODE_AT_FAULT, _YUNIKORN_GAVE_UP)):
        return replace(ending, outcome=Outcome.WITHDRAWN)
    spent_before = record.retries_spent - (attempt.ending is not None and attempt.ending.spends_retry)
    spends = verdict.retry is Retry.COUNTED and spent_before < scene.gang.retries
    return replace(
        ending,
        outcome=Outcome.LOST if cause == "Lost" else Outcome.FAILED,
        exit_code=verdict.exit_code,
        spends_retry=spends,
        final=not spends and verdict.retry is not Retry.FREE,
    )


def _ran_out_of_memory(pod: Json) -> bool:
    return any(dig(status, "state", "terminated", "reason") == "OOMKilled" for status in container_statuses(pod))


def _interruption(record: Record, scene: Scene) -> Ending | None:
    """Why a gang that is doing well has to stop."""
    workload, now = scene.workload, scene.now
    if ordered := _ordered_end(scene):
        return ordered
    if (deadline := next_deadline(record, scene)) is not None and now >= deadline:
        return Ending(Outcome.TIMED_OUT, now, "it ran past its activeDeadlineSeconds", "DeadlineExceeded", final=True)
    eviction = true_condition(workload, status.EVICTED)
    if eviction and eviction["reason"] == status.PREEMPTED:
        return Ending(Outcome.PREEMPTED, now, eviction["message"])
    if not status.is_active(workload):
        return Ending(Outcome.HELD, now, "it was put on hold")
    if eviction or status.admission_of(workload) is None:
        return Ending(Outcome.WITHDRAWN, now, eviction["message"] if eviction else "its admission was taken away")
    return None


def _stall(record: Record, scene: Scene) -> Ending | None:
    late = [scene.pods[name] for name, deadline in sorted(scene.start_by.items()) if deadline <= scene.now]
    placement = placement_of(scene.workload) if late else None
    if placement is None:
        return None
    nodes = [placement.of(pod).node for pod in late]
    where = f" on {nodes[0]}" if nodes[0] else ""
    cause = f"rank {labels_of(late[0])[keys.RANK]} did not start{where}: {stalls.cause(late[0])}"
    return stalls.ending(record, name_of(late[0]), cause, filter(None, nodes), scene.now)


def _node_loss(scene: Scene) -> Ending:
    node = min(scene.lost)
    pod = next((name for name, pod in scene.pods.items() if dig(pod, "spec", "nodeName") == node), "")
    return Ending(Outcome.WITHDRAWN, scene.now, f"node {node} was lost", "NodeLost", pod=pod)


def _ordered_end(scene: Scene) -> Ending | None:
    if scene.fault:
        return Ending(Outcome.FAILED, scene.now, scene.fault, "Invalid", final=True)
    if scene.gang is None or is_deleting(scene.gang.job) or is_deleting(scene.workload):
        return Ending(Outcome.CANCELLED, scene.now, "it was deleted", "Cancelled", final=True)
    if annotations_of(scene.gang.job).get(keys.CANCEL) == "true":
        return Ending(Outcome.CANCELLED, scene.now, "it was cancelled", "Cancelled", final=True)
    if status.eviction_reason(scene.workload) != status.TIMED_OUT:
        return None
    limit = duration.render(scene.workload["spec"]["maximumExecutionTimeSeconds"])
    return Ending(Outcome.TIMED_OUT, scene.now, f"it reached its time limit of {limit}", "DeadlineExceeded", final=True)


def _start_timeout(record: Record, scene: Scene) -> Ending | None:
    deadline = next_deadline(record, scene)
    if deadline is None or scene.now < deadline or unused_admission(record, scene.workload):
        return None
    message = "the whole gang could not be placed within its placeholderTimeoutInSeconds"
    return Ending(Outcome.TIMED_OUT, scene.now, message, "ResourceReservationTimeout", final=True)


def unused_admission(record: Record, workload: Json) -> str | None:
    if status.admission_of(workload) is None or status.eviction_reason(workload) or not status.is_active(workload):
        return None
    placement = placement_of(workload)
    used = record.attempts[-1].admission if record.attempts else None
    return placement.id if placement and placement.id != used else None


def was_shut_down(workload: Json, pods: Collection[Json]) -> bool:
    """Whether its admission's gang has stopped with its machine, which is then no time to count against it."""
    record = record_of(workload)
    if not record.attempts or unused_admission(record, workload):
        return False
    last = [pod for pod in pods if labels_of(pod).get(keys.ATTEMPT) == str(record.attempts[-1].number)]
    return all(map(has_ended, last)) and any(dig(pod, "status", "reason") == _SHUT_DOWN for pod in last)


def _state(record: Record, scene: Scene) -> State:
    if record.result:
        return _FINAL_STATES.get(record.result.outcome, State.FAILED)
    if record.current is None:
        return State.QUEUED if status.is_active(scene.workload) else State.HELD
    if record.current.ending:
        return State.STOPPING
    return State.RUNNING if record.current.pods and scene.assessment and scene.assessment.running else State.STARTING
