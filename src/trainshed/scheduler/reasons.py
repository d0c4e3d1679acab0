"""Why a workload waits, as data. Workloads are named by uid."""

from enum import StrEnum

from msgspec import Struct

from trainshed.scheduler.specs import PODS, Amounts, Cell, PoolSpec, Taint

SHOWN = 10
"""Lists of workloads and nodes in a reason are cut to this length."""


class Wait(StrEnum):
    """The kind of a reason. The first six values are reasons of Kueue's QuotaReserved condition."""

    QUOTA = "WaitingForQuota"
    EXCEEDS_MAX_QUOTA = "ExceedsMaxQuota"
    NO_MATCHING_FLAVOR = "NoMatchingFlavor"
    VICTIMS = "WaitingForPreemptedWorkloads"
    MISCONFIGURED = "Misconfigured"
    SUSPENDED = "Suspended"
    """Its LocalQueue or ClusterQueue is stopped."""
    NODES = "WaitingForNodes"
    BEHIND = "BehindOtherWorkloads"
    RESERVED = "RoomReserved"
    CAP = "CapReached"
    INACTIVE = "Inactive"
    BACKOFF = "Backoff"


class Holder(Struct, frozen=True):
    """A workload that has, or is promised, some of what is short."""

    uid: str
    cluster_queue: str
    amount: int
    """Of the cell; for nodes, of `NoNodes.held` on those that match."""
    priority: int
    evicting: bool = False
    promised: bool = False
    """It does not run yet: the room is held for it while its victims stop."""
    protected_until: int | None = None
    """The end of its queue's minimum run time, if that is still to come."""


class QuotaShortfall(Struct, frozen=True, tag=True):
    cell: Cell
    need: int
    """With what earlier pod sets take of the same cell."""
    available: int
    ceiling: int
    """The most that the queue could get if nothing ran anywhere."""
    nominal: int
    used: int
    """By the queue itself."""
    holders: tuple[Holder, ...] = ()
    """Largest first."""
    owners: tuple[Holder, ...] = ()
    """Those in the cohort's other queues that borrow nothing. Looked for only together with remedies."""


class UntoleratedTaint(Struct, frozen=True, tag=True):
    flavor: str
    taint: Taint


class LabelsConflict(Struct, frozen=True, tag=True):
    """The pod's node selector or affinity contradicts the flavor's node labels."""

    flavor: str


class TopologyMismatch(Struct, frozen=True, tag=True):
    flavor: str
    level: str | None
    """The level that the flavor's topology lacks. None if it has no topology, or needs a request that is absent."""
    has_topology: bool


class OtherPool(Struct, frozen=True, tag=True):
    """The workload is kept to a pool, and this is not that pool's flavor."""

    flavor: str
    pool: str


FlavorRefusal = QuotaShortfall | OtherPool | UntoleratedTaint | LabelsConflict | TopologyMismatch


class NoQuota(Struct, frozen=True, tag=True):
    """No flavor can take this pod set."""

    pod_set: str
    refusals: tuple[FlavorRefusal, ...]
    """At least one for each flavor, in the queue's order."""


class UncoveredResource(Struct, frozen=True, tag=True):
    pod_set: str
    resource: str


class NoNodes(Struct, frozen=True, tag=True):
    """Quota allows it, but the nodes cannot hold this pod set."""

    pod_set: str
    count: int
    request: Amounts
    """Of one pod."""
    fit: int
    """How many of its pods have room; in the best domain, if `level` is set."""
    level: str | None
    """The topology level that must hold the pods, or each slice of them."""
    nodes: int
    """All that there are."""
    unschedulable: int
    mismatched: int
    """Ruled out by selector, affinity, flavor labels or a missing topology label."""
    tainted: int
    lacking: Amounts
    """By resource: how many of the other nodes have too little of it free for one pod."""
    free: Amounts
    """Summed over the nodes that match."""
    largest: Amounts
    """By resource: the most that is free on any one node that matches."""
    fragmented: bool
    """Enough is free in all, but not together."""
    holders: tuple[Holder, ...] = ()
    held: str = PODS
    """The resource that the holders are listed for: one that is short, if any is."""
    unavailable_devices: tuple[tuple[str, str, str], ...] = ()
    """Node, GPU id and why."""
    pool: PoolSpec | None = None
    """The one that it was tried in."""
    in_other_pools: int = 0
    """Of the mismatched nodes."""


class Growth(StrEnum):
    """What a pool that can grow does for a workload. Of several pools, the one that comes first here is named."""

    STARTING = "Starting"
    FAILING = "Failing"
    NO_QUOTA = "NoQuota"
    """Those ahead of it, for which the pool grows, will have the quota."""
    AT_MAXIMUM = "AtMaximum"
    NEVER = "Never"
    """As many machines as the pool may have could not hold it."""


class AwaitingMachines(Struct, frozen=True, tag=True):
    pool: str
    growth: Growth
    count: int
    """How many of the machines that are starting it would use."""
    maximum: int
    shape: Amounts
    error: str
    """Of the last launch, if that failed."""
    retry_at: int
    nodes: NoNodes | None = None
    """How it stands with the nodes that there are."""


class AwaitingVictims(Struct, frozen=True, tag=True):
    """Its room is held for it, and it starts when these have stopped."""

    victims: tuple[str, ...]


class Behind(Struct, frozen=True, tag=True):
    """It would fit, or is not tried, because another workload goes first."""

    uid: str
    cluster_queue: str
    """That of the workload ahead: the head of a StrictFIFO queue also keeps other queues from borrowing."""


class Reserved(Struct, frozen=True, tag=True):
    """It would fit, but might then delay a gang that has a reservation."""

    uid: str
    cluster_queue: str
    until: int | None
    """It could start if its time limit ended by then. None if that gang waits for jobs that have no limit."""


class Cap(StrEnum):
    RUNNING = "max_running"
    RUNNING_PER_USER = "max_running_per_user"
    GPUS_PER_USER = "max_gpus_per_user"
    GPUS_PER_GROUP = "max_slots"


class CapReached(Struct, frozen=True, tag=True):
    cap: Cap
    limit: int
    used: int
    need: int
    holders: tuple[str, ...] = ()


class Inactivity(StrEnum):
    """Why a queue admits nothing. All but the cycle are reasons of Kueue's Active condition."""

    STOPPED = "Stopped"
    FLAVOR_NOT_FOUND = "FlavorNotFound"
    TOPOLOGY_NOT_FOUND = "TopologyNotFound"
    TERMINATING = "Terminating"
    COHORT_CYCLE = "CohortCycle"
    CLUSTER_QUEUE_INACTIVE = "ClusterQueueIsInactive"
    CLUSTER_QUEUE_MISSING = "ClusterQueueDoesNotExist"


class QueueInactive(Struct, frozen=True, tag=True):
    queue: str
    local: bool
    """Whether `queue` is a LocalQueue, or else a ClusterQueue."""
    why: Inactivity
    missing: tuple[str, ...] = ()
    """The flavors, topologies or ClusterQueue that do not exist."""


class LocalQueueMissing(Struct, frozen=True, tag=True):
    namespace: str
    name: str


class NamespaceNotSelected(Struct, frozen=True, tag=True):
    namespace: str
    cluster_queue: str


class PoolNotListed(Struct, frozen=True, tag=True):
    """It is kept to a pool whose flavor its ClusterQueue does not list."""

    pool: str
    cluster_queue: str


class Inactive(Struct, frozen=True, tag=True):
    """It is deactivated, being deleted or out of time."""

    out_of_time: bool = False


class NotBefore(Struct, frozen=True, tag=True):
    at: int


Reason = (
    NoQuota
    | UncoveredResource
    | NoNodes
    | AwaitingMachines
    | AwaitingVictims
    | Behind
    | Reserved
    | CapReached
    | QueueInactive
    | LocalQueueMissing
    | NamespaceNotSelected
    | PoolNotListed
    | Inactive
    | NotBefore
)


class RaiseQuota(Struct, frozen=True, tag=True):
    """This much more nominal quota in its ClusterQueue would start it."""

    cell: Cell
    by: int


class RaisePriority(Struct, frozen=True, tag=True):
    """At this priority it would start, by preempting or by going first."""

    to: int


class Shrink(Struct, frozen=True, tag=True):
    """With this many pods it would start without preempting."""

    pod_set: str
    count: int


class WaitUntil(Struct, frozen=True, tag=True):
    """It could preempt at this time, when a preemption delay or a minimum run time has passed."""

    at: int


Remedy = RaiseQuota | RaisePriority | Shrink | WaitUntil
