"""A workload as the scheduler tracks it."""

from enum import Enum, auto

from trainshed.scheduler.quota import Usage
from trainshed.scheduler.reasons import Wait
from trainshed.scheduler.specs import Admission, WorkloadSpec
lazy from trainshed.scheduler.lines import Shape
lazy from trainshed.scheduler.nodes import Node
lazy from trainshed.scheduler.queues import ClusterQueue, LocalQueue

Rank = tuple[int, int, str]


class Phase(Enum):
    WAITING = auto()
    PROMISED = auto()
    """Its room is held in the planned book, while gangs that still occupy it stop."""
    RUNNING = auto()
    EVICTING = auto()
    """It is in the present book only."""


MOVES = {
    Phase.WAITING: (Phase.PROMISED, Phase.RUNNING),
    Phase.PROMISED: (Phase.WAITING, Phase.RUNNING),
    Phase.RUNNING: (Phase.WAITING, Phase.EVICTING),
    Phase.EVICTING: (Phase.WAITING,),
}


class Workload:
    __slots__ = (
        "admission",
        "attempts",
        "due",
        "ends_at",
        "entitled",
        "evicted_for",
        "executed",
        "gpus",
        "latest",
        "local",
        "nodes",
        "pending",
        "phase",
        "queue",
        "rank",
        "reported",
        "reserve_at",
        "saved_at",
        "shape",
        "spec",
        "uid",
        "usage",
        "waiting_since",
    )

    queue: ClusterQueue
    """The one that it is charged to. Set, like `admission`, in every phase but WAITING."""
    admission: Admission

    def __init__(self, spec: WorkloadSpec, local: LocalQueue) -> None:
        self.uid = spec.uid
        self.describe(spec, local)
        self.latest = spec
        """As last announced. `spec` differs from it only by remembering pods that were done."""
        self.phase = Phase.WAITING
        self.shape: Shape | None = None
        """Set while it is in line."""
        self.usage: Usage = {}
        self.gpus = 0
        """Of that usage."""
        self.nodes: tuple[Node, ...] = ()
        self.entitled = False
        """Gangs were evicted for it, so nothing but a preemption takes its promised room away."""
        self.evicted_for: str | None = None
        self.attempts = 0
        self.executed = spec.past_execution_time
        """Seconds, over earlier admissions."""
        self.pending = False
        """Whether its LocalQueue counts it as pending."""
        self.due: int | None = None
        self.reported: Wait | None = None
        self.waiting_since = spec.created
        self.reserve_at: int | None = None
        """When it is next considered for a reservation."""
        self.saved_at: int | None = None
        self.ends_at: int | None = None

    def describe(self, spec: WorkloadSpec, local: LocalQueue) -> None:
        self.spec = spec
        self.local = local
        self.rank: Rank = (-spec.priority, spec.created, spec.uid)

    def victim_rank(self) -> Rank:
        return self.spec.priority, -self.admission.at, self.uid

    @property
    def started(self) -> bool:
        return self.phase is Phase.RUNNING or self.phase is Phase.EVICTING

    def counts(self) -> tuple[int, ...]:
        """By pod set, how many pods have yet to finish."""
        done = self.spec.reclaimable
        return tuple(max(0, pod_set.count - done.get(pod_set.name, 0)) for pod_set in self.spec.pod_sets)

    def time_left(self) -> int | None:
        """Of its execution time, not counting the current admission."""
        limit = self.spec.max_execution_time
        return None if limit is None else limit - self.executed

    def is_overdue(self, now: int) -> bool:
        return self.reserve_at is not None and self.reserve_at <= now

    def deadline(self) -> int | None:
        """When the current admission reaches its time limit."""
        left = self.time_left()
        return None if left is None else self.admission.at + left

    def protected_until(self) -> int:
        return self.admission.at + self.queue.spec.limits.min_run_time
