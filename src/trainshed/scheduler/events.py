"""What the scheduler is told. An event only changes state: decisions wait for `Scheduler.schedule`.

Events may come in any order, and may repeat. One that names something unknown does nothing.
"""

from msgspec import Struct

from trainshed.scheduler.fleets import Fleet
from trainshed.scheduler.specs import (
    Admission,
    ClusterQueueSpec,
    CohortSpec,
    FlavorSpec,
    Labels,
    LocalQueueSpec,
    NodeSpec,
    TopologySpec,
    WorkloadSpec,
)


class TimePassed(Struct, frozen=True):
    """The only clock. Send it first in a batch. A time earlier than the last one is ignored."""

    now: int


class FlavorUpserted(Struct, frozen=True):
    spec: FlavorSpec


class FlavorRemoved(Struct, frozen=True):
    name: str


class TopologyUpserted(Struct, frozen=True):
    spec: TopologySpec


class TopologyRemoved(Struct, frozen=True):
    name: str


class CohortUpserted(Struct, frozen=True):
    spec: CohortSpec


class CohortRemoved(Struct, frozen=True):
    name: str


class ClusterQueueUpserted(Struct, frozen=True):
    spec: ClusterQueueSpec


class ClusterQueueRemoved(Struct, frozen=True):
    """Its admitted workloads run on, and keep their nodes."""

    name: str


class LocalQueueUpserted(Struct, frozen=True):
    spec: LocalQueueSpec


class LocalQueueRemoved(Struct, frozen=True):
    namespace: str
    name: str


class NamespaceUpserted(Struct, frozen=True):
    """A namespace that was never announced has no labels."""

    name: str
    labels: Labels


class NamespaceRemoved(Struct, frozen=True):
    name: str


class NodeUpserted(Struct, frozen=True):
    spec: NodeSpec


class NodeRemoved(Struct, frozen=True):
    """Workloads with pods on it are not evicted: their controller sees the pods go."""

    name: str


class FleetChanged(Struct, frozen=True):
    """A pool can grow, and has these machines. Gangs on one that is reclaimed or ending are evicted."""

    fleet: Fleet


class FleetRemoved(Struct, frozen=True):
    pool: str


class WorkloadUpserted(Struct, frozen=True):
    """A new or changed workload.

    An `admission` is adopted if the workload holds none, as after a restart. Its absence never takes one away,
    because the event may be older than an `Admit` that is still being written: only `GangStopped` does that.
    """

    spec: WorkloadSpec
    admission: Admission | None = None
    evicting: bool = False
    """It has been told to stop already. It is not evicted again, and its room counts as being vacated."""
    evicting_for: str | None = None
    """The preemptor's uid, if known. That workload is planned first, so it finds its room again after a restart."""


class ProgressReported(Struct, frozen=True):
    """What a running job has said of its current attempt. It is forgotten when the gang stops."""

    uid: str
    saved_at: int | None = None
    """The time of its last checkpoint."""
    ends_at: int | None = None
    """When it expects to finish."""


class GangStopped(Struct, frozen=True):
    """The workload gave its admission back, evicted or not, and waits again in its old place.

    It is also how to undo an `Admit` that could not be written.
    """

    uid: str
    attempt: int | None = None
    """If given, the event is ignored unless it is that of the current admission."""
    executed: int | None = None
    """Its seconds over all admissions, where they are known better: it may have stopped long before this is told."""


class WorkloadFinished(Struct, frozen=True):
    """It has finished or is gone. What it held is free, and the scheduler forgets it."""

    uid: str


Event = (
    TimePassed
    | FlavorUpserted
    | FlavorRemoved
    | TopologyUpserted
    | TopologyRemoved
    | CohortUpserted
    | CohortRemoved
    | ClusterQueueUpserted
    | ClusterQueueRemoved
    | LocalQueueUpserted
    | LocalQueueRemoved
    | NamespaceUpserted
    | NamespaceRemoved
    | NodeUpserted
    | NodeRemoved
    | FleetChanged
    | FleetRemoved
    | WorkloadUpserted
    | ProgressReported
    | GangStopped
    | WorkloadFinished
)
