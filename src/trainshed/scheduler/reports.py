"""The answers to the scheduler's queries."""

from collections.abc import Mapping

from msgspec import Struct

from trainshed.scheduler.effects import Evict
from trainshed.scheduler.reasons import QueueInactive, Reason, Remedy, Wait
from trainshed.scheduler.specs import Admission, Amounts, Cell


class Outlook(Struct, frozen=True):
    """What would happen to a waiting workload as things stand. It has a `reason`, an `admission` or both."""

    reason: Reason | None = None
    """Why it cannot start at once."""
    wait: Wait | None = None
    """The kind of that reason."""
    admission: Admission | None = None
    """Where it would start: at once if there is no `reason`, else when its victims have stopped."""
    evictions: tuple[Evict, ...] = ()
    """Whom it would preempt, leaving out those who are stopping already."""
    cluster_queue: str | None = None
    position: int | None = None
    """How many are ahead of it in its ClusterQueue. None if it is not in line."""
    ahead: tuple[str, ...] = ()
    """The first few of those."""
    remedies: tuple[Remedy, ...] = ()
    """Each alone would do."""
    reserved: bool = False
    """Room is reserved for it as it comes free."""


class ClusterQueueStatus(Struct, frozen=True):
    inactive: QueueInactive | None
    pending: int
    """Not counting workloads that are deactivated or in a stopped LocalQueue."""
    admitted: int
    """Counting those that are being evicted."""
    usage: Mapping[Cell, int]
    """Every cell that it lists, in order, and any other that it still uses."""
    borrowed: Mapping[Cell, int]
    weighted_share: int
    """Rounded up; 2**63 - 1 if it borrows with weight 0."""


class LocalQueueStatus(Struct, frozen=True):
    inactive: QueueInactive | None
    pending: int
    admitted: int
    usage: Mapping[Cell, int]
    """Every cell that its ClusterQueue lists, in order, and any other that it still uses."""
    consumed: Amounts
    """Decayed past usage in thousandths of a unit; empty without `Settings.usage_decay`."""


class Changes(Struct, frozen=True):
    """Queues and cohorts whose status may have changed. Each list is sorted, and names only what exists."""

    cluster_queues: tuple[str, ...]
    local_queues: tuple[tuple[str, str], ...]
    """Namespace and name."""
    cohorts: tuple[str, ...]
