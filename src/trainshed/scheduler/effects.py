"""What the scheduler has decided. Its own state already reflects each effect when it is returned."""

from enum import StrEnum

from msgspec import Struct

from trainshed.scheduler.reasons import Wait
from trainshed.scheduler.specs import Admission, Cell


class Rule(StrEnum):
    """What made a preemption legal. The values are the reasons of Kueue's Preempted condition."""

    IN_QUEUE = "InClusterQueue"
    RECLAIM = "InCohortReclamation"
    RECLAIM_WHILE_BORROWING = "InCohortReclaimWhileBorrowing"
    FAIR_SHARING = "InCohortFairSharing"
    BACKFILL = "Backfill"
    """Not Kueue's: the victim started in room that was reserved for the preemptor."""


class Choice(StrEnum):
    """What set a victim apart from the next candidate that was spared."""

    ONLY_CANDIDATE = "OnlyCandidate"
    """No candidate was spared."""
    FREES_ENOUGH = "FreesEnough"
    """Candidates that come before it were spared, because they would not have made the right room."""
    BORROWING = "Borrowing"
    """Its queue is borrowing, and borrowers go first."""
    HIGHEST_SHARE = "HighestShare"
    LOWEST_PRIORITY = "LowestPriority"
    NEWEST = "Newest"
    LEAST_LOSS = "LeastLoss"
    """By the checkpoints that jobs report, these victims lose less work than Kueue's would."""
    TIE = "Tie"
    """Same priority, and admitted in the same second: the uid decided."""


class Preempted(Struct, frozen=True, tag=True):
    preemptor: str
    """Its uid."""
    preemptor_queue: str
    """Its ClusterQueue."""
    rule: Rule
    choice: Choice
    cells: tuple[Cell, ...] = ()
    """Quota that the victim holds and the preemptor was short of."""
    nodes: tuple[str, ...] = ()
    """Nodes of the victim's that the preemptor will use."""


class Drained(Struct, frozen=True, tag=True):
    """A queue's stop policy is HoldAndDrain."""

    queue: str
    local: bool
    """Whether that is its LocalQueue, or else its ClusterQueue."""


class Disabled(Struct, frozen=True, tag=True):
    """A node that it runs on, or one of its GPUs there, was taken out of use."""

    node: str
    device: str | None = None


class Deactivated(Struct, frozen=True, tag=True):
    """Its `active` is false."""


class OutOfTime(Struct, frozen=True, tag=True):
    """It has run for its `max_execution_time`.

    It is not admitted again until its limit is raised, or it is deactivated and then activated, which starts
    the count afresh from its `past_execution_time`.
    """

    limit: int


class Reclaimed(Struct, frozen=True, tag=True):
    """The machine under one of its pods is going away."""

    pool: str
    node: str


Cause = Preempted | Drained | Disabled | Deactivated | OutOfTime | Reclaimed


class Admit(Struct, frozen=True):
    uid: str
    admission: Admission


class Evict(Struct, frozen=True):
    """Stop the gang, then send `GangStopped`. Until then it keeps all that it holds. At most one per admission."""

    uid: str
    cause: Cause


class Waiting(Struct, frozen=True):
    """These workloads wait, for another kind of reason than was last reported. `Scheduler.why` has the details."""

    uids: tuple[str, ...]
    wait: Wait


Effect = Admit | Evict | Waiting
