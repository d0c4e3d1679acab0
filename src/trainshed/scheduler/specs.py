"""What the scheduler is told about queues, nodes and workloads.

Amounts are integers (millicores for cpu, whole units otherwise) and times are whole seconds. Enum values are
Kueue's own words, so `Strategy(text)` reads a manifest's field. The scheduler trusts that specs were validated,
and never changes one.
"""

from collections.abc import Mapping
from enum import StrEnum
from fractions import Fraction
from typing import NamedTuple

from msgspec import Struct

Amounts = Mapping[str, int]
"""By resource name."""
Labels = Mapping[str, str]

HOSTNAME = "kubernetes.io/hostname"
WHOLE_NODE = "*"
WHOLE_WEIGHT = 10**6
PODS = "pods"
"""Each pod takes one of this resource, from the queues that cover it and the nodes that report it."""


class Cell(NamedTuple):
    """The unit in which quota is kept."""

    flavor: str
    resource: str


class Operator(StrEnum):
    IN = "In"
    NOT_IN = "NotIn"
    EXISTS = "Exists"
    DOES_NOT_EXIST = "DoesNotExist"
    GT = "Gt"
    LT = "Lt"


class Requirement(Struct, frozen=True):
    """One expression of a label selector. A `matchLabels` entry is `In` with one value."""

    key: str
    operator: Operator
    values: tuple[str, ...] = ()


class NodeTerm(Struct, frozen=True):
    """One term of a required node affinity: all of it must hold."""

    labels: tuple[Requirement, ...] = ()
    names: tuple[Requirement, ...] = ()
    """`matchFields`, which can only test the node's name."""


class Taint(Struct, frozen=True):
    key: str
    value: str = ""
    effect: str = "NoSchedule"


class Toleration(Struct, frozen=True):
    key: str = ""
    """Empty for every key."""
    value: str | None = None
    """None for the operator `Exists`."""
    effect: str = ""
    """Empty for every effect."""


class Fit(StrEnum):
    """Which node a pod without a topology goes to."""

    BEST = "best"
    """The fullest that has room."""
    WORST = "worst"
    """The emptiest."""


class PoolSpec(Struct, frozen=True):
    """Nodes, or GPUs of a node, that only the flavor of the same name may use."""

    name: str
    fit: Fit = Fit.BEST
    max_aux: int = 100
    """On one node, how many pods of its workloads that have no GPUs."""
    partial: bool = False
    """It has some GPUs of a node, and shares the rest of that node with others."""


class FlavorSpec(Struct, frozen=True):
    name: str
    node_labels: Labels = {}
    taints: tuple[Taint, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    topology: str | None = None
    pool: PoolSpec | None = None


class TopologySpec(Struct, frozen=True):
    name: str
    levels: tuple[str, ...]
    """Node labels, widest first."""


class Quota(Struct, frozen=True):
    nominal: int
    borrowing_limit: int | None = None
    lending_limit: int | None = None


class FlavorQuotas(Struct, frozen=True):
    flavor: str
    resources: Mapping[str, Quota]


class ResourceGroup(Struct, frozen=True):
    """Resources that a pod set takes from one flavor. Flavors are tried in order."""

    resources: tuple[str, ...]
    flavors: tuple[FlavorQuotas, ...]

    def lists(self, flavor: str) -> bool:
        return any(quotas.flavor == flavor for quotas in self.flavors)


class CohortSpec(Struct, frozen=True):
    name: str
    parent: str | None = None
    groups: tuple[ResourceGroup, ...] = ()
    weight: Fraction = Fraction(1)


class Strategy(StrEnum):
    BEST_EFFORT_FIFO = "BestEffortFIFO"
    STRICT_FIFO = "StrictFIFO"


class StopPolicy(StrEnum):
    NONE = "None"
    HOLD = "Hold"
    HOLD_AND_DRAIN = "HoldAndDrain"


class Preempt(StrEnum):
    """Whom a workload may preempt."""

    NEVER = "Never"
    LOWER_PRIORITY = "LowerPriority"
    LOWER_OR_NEWER_EQUAL_PRIORITY = "LowerOrNewerEqualPriority"
    ANY = "Any"


class PreemptionPolicy(Struct, frozen=True):
    within_queue: Preempt = Preempt.NEVER
    reclaim: Preempt = Preempt.NEVER
    while_borrowing: Preempt = Preempt.NEVER
    """`borrowWithinCohort.policy`."""
    max_priority_threshold: int | None = None


class Fungibility(Struct, frozen=True):
    try_next_when_borrowing: bool = False
    try_next_when_preempting: bool = True
    prefer_preemption: bool = False
    """`preference: PreemptionOverBorrowing`."""


class Limits(Struct, frozen=True):
    """A ClusterQueue's rules beyond Kueue's. Each is off unless set."""

    min_run_time: int = 0
    """For this long after admission, the queue's workloads cannot be preempted."""
    preemption_delay: int = 0
    """For this long after creation, the queue's workloads cannot preempt."""
    max_running: int | None = None
    max_running_per_user: int | None = None
    max_gpus_per_user: int | None = None


class Policy(StrEnum):
    """How a pool's queue is ordered. See `policies`."""

    PRIORITY = "Priority"
    FAIR_SHARE = "FairShare"
    """It needs `Preempt.ANY` within the queue, and narrows that down."""
    ROUND_ROBIN = "RoundRobin"


class ClusterQueueSpec(Struct, frozen=True):
    name: str
    cohort: str | None = None
    groups: tuple[ResourceGroup, ...] = ()
    namespace_selector: tuple[Requirement, ...] | None = ()
    """Empty selects every namespace. None, for a manifest without the field, selects none."""
    strategy: Strategy = Strategy.BEST_EFFORT_FIFO
    stop_policy: StopPolicy = StopPolicy.NONE
    preemption: PreemptionPolicy = PreemptionPolicy()
    fungibility: Fungibility = Fungibility()
    weight: Fraction = Fraction(1)
    usage_based: bool = False
    """`admissionMode: UsageBasedAdmissionFairSharing`. It needs `Settings.usage_decay`."""
    limits: Limits = Limits()
    terminating: bool = False
    """Being deleted: it admits nothing more."""
    policy: Policy | None = None
    """Set for a pool's own queue, in place of `strategy` and `usage_based`."""
    max_slots: int | None = None
    """Under `Policy.FAIR_SHARE`, the most GPUs that one group may hold."""


class LocalQueueSpec(Struct, frozen=True):
    namespace: str
    name: str
    cluster_queue: str
    stop_policy: StopPolicy = StopPolicy.NONE
    weight: Fraction = Fraction(1)
    consumed: Amounts = {}
    """Decayed past usage in thousandths of a unit (millicores), as `LocalQueueStatus` gave it. Read at first sight."""


class NodeSpec(Struct, frozen=True):
    name: str
    allocatable: Amounts
    labels: Labels = {}
    taints: tuple[Taint, ...] = ()
    schedulable: bool = True
    """Ready and not cordoned."""
    devices: tuple[str, ...] = ()
    """GPU ids in the order to hand them out. Empty if the node only reports a count."""
    unavailable_devices: Mapping[str, str] = {}
    """For each GPU that may not be handed out for now, why not."""
    used_by_others: Amounts = {}
    """Requests of the pods that this scheduler did not place."""
    pool: PoolSpec | None = None
    """The pool that has the node, apart from the GPUs in `device_pools`."""
    device_pools: Mapping[str, PoolSpec] = {}
    disabled: frozenset[str] = frozenset()
    """The GPUs, or `WHOLE_NODE`, whose workloads must stop. They are to be unavailable or unschedulable too."""


class Slice(Struct, frozen=True):
    """Each run of `size` pods stays in one domain of `level`."""

    level: str
    size: int


class TopologyRequest(Struct, frozen=True):
    required: str | None = None
    preferred: str | None = None
    unconstrained: bool = False
    slices: tuple[Slice, ...] = ()
    """Widest first."""
    group: str | None = None
    """Pod sets with one group share a flavor and a domain."""


class PodSet(Struct, frozen=True):
    name: str
    count: int
    requests: Amounts
    """Of one pod."""
    min_count: int | None = None
    node_selector: Labels = {}
    affinity: tuple[NodeTerm, ...] = ()
    """Required node affinity: one term must hold, if there are any."""
    tolerations: tuple[Toleration, ...] = ()
    topology: TopologyRequest | None = None


class ShareSpec(Struct, frozen=True):
    """A workload's standing in a pool that shares between groups of jobs."""

    group: str = ""
    """Within its namespace. If empty, it is a group by itself."""
    weight: int = WHOLE_WEIGHT
    """In millionths."""
    max_slots: int | None = None


class WorkloadSpec(Struct, frozen=True):
    uid: str
    namespace: str
    name: str
    queue: str
    """A LocalQueue in its namespace."""
    pod_sets: tuple[PodSet, ...]
    priority: int = 0
    created: int = 0
    """Its place in the queue, after priority and before uid."""
    placed: bool = False
    """Whether it gets nodes as well as quota. If not, it is placed only in flavors that have a topology."""
    user: str = ""
    active: bool = True
    """False evicts it and keeps it out of the queue."""
    deleting: bool = False
    """It keeps what it holds until it is finished or removed, and is never admitted."""
    not_before: int = 0
    reclaimable: Mapping[str, int] = {}
    """By pod set, how many pods are done. Their quota goes back; their nodes only once the whole pod set is done."""
    max_execution_time: int | None = None
    past_execution_time: int = 0
    """Summed over earlier admissions. The scheduler adds those that it sees end, and goes by the larger sum."""
    pool: str = ""
    """It is kept to this flavor, unless its ClusterQueue is that pool's own."""
    share: ShareSpec = ShareSpec()


class Place(Struct, frozen=True):
    """Where one pod runs."""

    node: str
    devices: tuple[str, ...] = ()


class Domain(Struct, frozen=True):
    values: tuple[str, ...]
    """One for each level."""
    count: int


class TopologyAssignment(Struct, frozen=True):
    levels: tuple[str, ...]
    """Only the hostname, if that is the topology's last level."""
    domains: tuple[Domain, ...]
    """In the order of the pods."""


class PodSetAssignment(Struct, frozen=True):
    name: str
    count: int
    flavors: Mapping[str, str]
    """By resource."""
    usage: Amounts
    """Of all `count` pods."""
    places: tuple[Place, ...] = ()
    """One for each pod, in order; empty if it has quota only. When restoring, `topology` can stand in for it."""
    topology: TopologyAssignment | None = None


class Admission(Struct, frozen=True):
    cluster_queue: str
    pod_sets: tuple[PodSetAssignment, ...]
    at: int = 0
    """When the quota was reserved."""
    attempt: int | None = None
    """Counts the workload's admissions by this scheduler, from 0. None for one read back from an object."""


class FairStrategy(StrEnum):
    FINAL_SHARE = "LessThanOrEqualToFinalShare"
    INITIAL_SHARE = "LessThanInitialShare"


class UsageDecay(Struct, frozen=True):
    """Kueue's `admissionFairSharing`."""

    half_life: int
    sampling_interval: int
    resource_weights: Mapping[str, Fraction] = {}
    """1 for a resource that is not named. A weight applies to whole units: cores, for cpu."""


class Settings(Struct, frozen=True):
    fair_sharing: bool = False
    fair_strategies: tuple[FairStrategy, ...] = (FairStrategy.FINAL_SHARE, FairStrategy.INITIAL_SHARE)
    usage_decay: UsageDecay | None = None
    fit: Fit = Fit.BEST
    gpu: str = "nvidia.com/gpu"
    """The resource that a node's `devices` are, and that `max_gpus_per_user` counts."""
    spare_work: bool = True
    """Whether victims are chosen by the work that they would lose. See `thrift`."""
    reserve_after: int | None = 1800
    """How long a gang waits before room is reserved for it; None for ever. See `reservations`."""
    search_steps: int = 20_000
    """How many trial evictions one workload's search for victims may make before it gives up."""
    crowd: int = 64
    """Up to this many set-aside shapes in a tree are all tried again when room comes free. See `wakeups`."""
