"""A job's state and history, as kept on its Workload. Times are seconds since the epoch."""

from enum import StrEnum

import msgspec

from trainshed.api import keys
from trainshed.api.objects import Json, annotations_of, with_annotations


class State(StrEnum):
    QUEUED = "Queued"
    HELD = "Held"
    STARTING = "Starting"
    RUNNING = "Running"
    STOPPING = "Stopping"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    CANCELLED = "Cancelled"

    @property
    def is_final(self) -> bool:
        return self in (State.SUCCEEDED, State.FAILED, State.CANCELLED)


class Outcome(StrEnum):
    """Why an attempt ended."""

    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    LOST = "Lost"
    """Its processes vanished and left no exit code, as in a reboot."""
    PREEMPTED = "Preempted"
    HELD = "Held"
    WITHDRAWN = "Withdrawn"
    """Stopped through no fault of the job's, such as a drained queue or a GPU that was taken."""
    TIMED_OUT = "TimedOut"
    CANCELLED = "Cancelled"


class Ending(msgspec.Struct, frozen=True, omit_defaults=True):
    """Decided once, before any pod is told to stop, so that how the pods then exit cannot change it."""

    outcome: Outcome
    at: float
    message: str = ""
    reason: str = ""
    """For the job's `Failed` condition, in the words of its kind's own controller."""
    final: bool = False
    """Whether the job ends with this attempt."""
    spends_retry: bool = False
    exit_code: int | None = None
    rank: int | None = None
    pod: str = ""
    """The pod that failed first. Its log is the owner's to read, so no line of it is copied here."""
    nodes: tuple[str, ...] = ()
    """Those on which pods could not start."""


class Attempt(msgspec.Struct, frozen=True, omit_defaults=True):
    number: int
    admission: str
    """The id of its placement."""
    started: float
    queue: str = ""
    gpus: int = 0
    """With the ClusterQueue: what it was granted, for the accounts."""
    ports: dict[str, int] = {}
    """Where pods share one network: the real port that stands for each `host:port` of the gang."""
    pods: int = 0
    """How many pods it has been seen to have, so that a deleted one is missed rather than made again."""
    listens: bool = False
    """Whether the job watches for notice through `trainshed.training`."""
    checkpoint_at: float | None = None
    ending: Ending | None = None
    ended: float | None = None
    """When its last process was gone."""


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    state: State = State.QUEUED
    attempts: tuple[Attempt, ...] = ()
    result: Ending | None = None
    """How the job ended."""
    expires: float | None = None
    """When its time to live runs out."""
    suspend: bool = False
    """The job's own `suspend` field as last seen. Only a change of it holds or releases the job."""
    progress: Json | None = None
    """The job's latest report, in the shape of Trainer's `trainerStatus`."""

    @property
    def current(self) -> Attempt | None:
        """The attempt that may still have processes."""
        return self.attempts[-1] if self.attempts and self.attempts[-1].ended is None else None

    @property
    def preemptions(self) -> int:
        return sum(a.ending.outcome is Outcome.PREEMPTED for a in self.attempts if a.ending)

    @property
    def retries_spent(self) -> int:
        return sum(a.ending.spends_retry for a in self.attempts if a.ending)


_DECODER = msgspec.json.Decoder(Record)


def record_of(workload: Json) -> Record:
    return _DECODER.decode(annotations_of(workload).get(keys.RECORD, "{}"))


def with_record(workload: Json, record: Record) -> Json:
    return with_annotations(workload, {keys.RECORD: msgspec.json.encode(record).decode()})
