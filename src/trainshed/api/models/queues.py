"""Kueue's kinds that administrators write (`kueue.x-k8s.io/v1beta2`)."""

from decimal import Decimal
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from trainshed.api import keys, quantity
from trainshed.api.changes import frozen
from trainshed.api.errors import Cause
from trainshed.api.model import Advice, Faults, Model, distinct, parsed_by, refused, repeats, unparsable
from trainshed.api.models.extensions import QueueMeta
from trainshed.api.models.meta import (
    Count,
    Int32,
    LabelKey,
    Labels,
    LabelSelector,
    Name,
    Quantity,
    Resource,
    Status,
    exceeds,
)
from trainshed.api.models.pod import Taint, Toleration
from trainshed.api.objects import Json, dig

MOST_PER_QUEUE = 256

StopPolicy = Literal["None", "Hold", "HoldAndDrain"]
NoAdmissionChecks = Annotated[Any, refused("admission checks are not supported; remove this field")]


class ResourceFlavorSpec(Model):
    node_labels: Annotated[Labels, Meta(max_length=8)] | None = None
    """The flavor's nodes are those that have all of these labels."""
    node_taints: Annotated[list[Taint], Meta(max_length=8)] | None = None
    """Only workloads that tolerate these taints get the flavor."""
    tolerations: Annotated[list[Toleration], Meta(max_length=8)] | None = None
    """Given to the pods of every workload that gets the flavor."""
    topology_name: Name | None = None
    """The Topology by which pods are kept close together. Once set, it cannot change."""

    def faults(self) -> Faults:
        if self.topology_name and not self.node_labels:
            yield Cause("nodeLabels", "is required with topologyName; add a label that the flavor's nodes have")


class ResourceFlavor(Resource):
    """A kind of machine, such as one model of GPU, that has a quota of its own."""

    spec: ResourceFlavorSpec = field(default_factory=ResourceFlavorSpec)

    @staticmethod
    def update_faults(new: Json, old: Json) -> Faults:
        if dig(old, "spec", "topologyName"):
            yield from frozen(new, old, "spec.topologyName", "once set; create another flavor instead")


class Level(Model):
    node_label: LabelKey


class TopologySpec(Model):
    levels: Annotated[list[Level], Meta(min_length=1, max_length=16), distinct("node_label")]
    """Node labels, from the widest domain to the narrowest."""

    def faults(self) -> Faults:
        for index, level in enumerate(self.levels[:-1]):
            if level.node_label == keys.HOSTNAME:
                yield Cause(f"levels[{index}].nodeLabel", f"{keys.HOSTNAME} is the narrowest level; move it to the end")


class Topology(Resource, kw_only=True):
    """How nodes are grouped into racks, blocks and the like."""

    spec: TopologySpec

    @staticmethod
    def update_faults(new: Json, old: Json) -> Faults:
        if any(doc["spec"]["levels"][-1]["nodeLabel"] != keys.HOSTNAME for doc in (new, old)):
            why = f"unless the last level is {keys.HOSTNAME} before and after; create another Topology instead"
            yield from frozen(new, old, "spec.levels", why)


class Quota(Model):
    name: LabelKey
    nominal_quota: Quantity
    """The amount that is guaranteed."""
    borrowing_limit: Quantity | None = None
    """The most that may be borrowed on top of the nominal quota. If absent, there is no limit."""
    lending_limit: Quantity | None = None
    """The most of the nominal quota that others may borrow. If absent, they may borrow all that is idle."""

    @property
    def limits(self) -> dict[str, Quantity]:
        both = {"borrowingLimit": self.borrowing_limit, "lendingLimit": self.lending_limit}
        return {key: amount for key, amount in both.items() if amount is not None}

    def faults(self) -> Faults:
        for key, amount in {"nominalQuota": self.nominal_quota, **self.limits}.items():
            yield from unparsable(key, quantity.parse, amount, self.name)


class FlavorQuotas(Model):
    name: Name
    resources: Annotated[list[Quota], Meta(min_length=1, max_length=64)]
    """A quota for each covered resource, in the same order."""


class ResourceGroup(Model):
    covered_resources: Annotated[list[LabelKey], Meta(min_length=1, max_length=64)]
    """Resources that a pod set always takes from the same flavor."""
    flavors: Annotated[list[FlavorQuotas], Meta(min_length=1, max_length=64)]
    """Tried in this order."""

    def faults(self) -> Faults:
        covered = self.covered_resources
        fix = f"list exactly the coveredResources, in their order: {', '.join(covered)}"
        for f, flavor in enumerate(self.flavors):
            if len(flavor.resources) != len(covered):
                yield Cause(f"flavors[{f}].resources", f"has {len(flavor.resources)} of {len(covered)} entries; {fix}")
                continue
            for r, (quota, expected) in enumerate(zip(flavor.resources, covered, strict=True)):
                if quota.name != expected:
                    yield Cause(f"flavors[{f}].resources[{r}].name", f'is "{quota.name}", not "{expected}"; {fix}')


def _parse_weight(weight: Quantity) -> None:
    exact = quantity.number(weight)
    if exact and not Decimal("1e-9") < exact <= quantity.LARGEST:
        raise ValueError(f"{weight} is out of range; use 0, or a number above 1e-9 and below 2^63")


class FairSharing(Model):
    weight: Annotated[Quantity, parsed_by(_parse_weight)] = 1
    """Twice the weight earns twice the share. With 0, it gets only what nobody else wants."""


class QuotaHolder(Model):
    resource_groups: Annotated[list[ResourceGroup], Meta(max_length=16)] = field(default_factory=list)
    """The quotas, by flavor and resource."""
    fair_sharing: FairSharing | None = None

    def quotas(self) -> list[tuple[str, Quota]]:
        return [
            (f"resourceGroups[{g}].flavors[{f}].resources[{r}]", quota)
            for g, group in enumerate(self.resource_groups)
            for f, flavor in enumerate(group.flavors)
            for r, quota in enumerate(flavor.resources)
        ]

    def faults(self) -> Faults:
        resources, flavors = [], []
        for g, group in enumerate(self.resource_groups):
            at = f"resourceGroups[{g}]"
            resources += [(f"{at}.coveredResources[{i}]", name) for i, name in enumerate(group.covered_resources)]
            flavors += [(f"{at}.flavors[{i}].name", flavor.name) for i, flavor in enumerate(group.flavors)]
        for noun, names in (("resources", resources), ("flavors", flavors)):
            yield from repeats(names)
            if len(names) > MOST_PER_QUEUE:
                yield Cause("resourceGroups", f"has {len(names)} {noun} in all; use at most {MOST_PER_QUEUE}")

    def limit_faults(self, parent_field: str, parent: str | None) -> Faults:
        for path, quota in [] if parent else self.quotas():
            for limit in quota.limits:
                yield Cause(f"{path}.{limit}", f"needs a cohort to share with; set spec.{parent_field}, or remove it")


class CohortSpec(QuotaHolder):
    parent_name: Name | None = None
    """The Cohort above this one."""

    def faults(self) -> Faults:
        yield from super().faults()
        yield from self.limit_faults("parentName", self.parent_name)


class Cohort(Resource):
    """A group of queues and cohorts that lend each other idle quota, and may have some of its own to lend."""

    spec: CohortSpec = field(default_factory=CohortSpec)
    status: Status | None = None


class BorrowWithinCohort(Model):
    policy: Literal["Never", "LowerPriority"] = "Never"
    max_priority_threshold: Int32 | None = None
    """Only workloads of this priority or less can be preempted by one that borrows."""


class Preemption(Model):
    within_cluster_queue: Literal["Never", "LowerPriority", "LowerOrNewerEqualPriority"] = "Never"
    """Which of this queue's own workloads give way to a waiting one."""
    reclaim_within_cohort: Literal["Never", "LowerPriority", "Any"] = "Never"
    """Which borrowers in other queues give way when this queue wants its nominal quota back."""
    borrow_within_cohort: BorrowWithinCohort = field(default_factory=BorrowWithinCohort)
    """Whether a workload that itself has to borrow may preempt other borrowers."""

    def faults(self) -> Faults:
        if self.borrow_within_cohort.policy != "Never" and self.reclaim_within_cohort == "Never":
            yield Cause("borrowWithinCohort.policy", "needs reclaimWithinCohort; set that to LowerPriority or Any")


class FlavorFungibility(Model):
    when_can_borrow: Literal["MayStopSearch", "TryNextFlavor"] = "MayStopSearch"
    """Whether to settle for a flavor in which the workload fits by borrowing."""
    when_can_preempt: Literal["MayStopSearch", "TryNextFlavor"] = "TryNextFlavor"
    """Whether to settle for a flavor in which the workload fits by preempting."""
    preference: Literal["BorrowingOverPreemption", "PreemptionOverBorrowing"] | None = None

    def faults(self) -> Faults:
        if self.preference and {self.when_can_borrow, self.when_can_preempt} != {"TryNextFlavor"}:
            yield Cause("preference", "needs every flavor tried; set whenCanBorrow and whenCanPreempt to TryNextFlavor")


class AdmissionScope(Model):
    admission_mode: Literal["UsageBasedAdmissionFairSharing", "NoAdmissionFairSharing"]
    """Whether the LocalQueue that has used least of late goes first."""


class ClusterQueueFields(QuotaHolder):
    """What both versions have."""

    namespace_selector: LabelSelector | None = None
    """The namespaces whose workloads may be admitted: `{}` for all. If absent, none may."""
    queueing_strategy: Literal["BestEffortFIFO", "StrictFIFO"] = "BestEffortFIFO"
    """Under StrictFIFO, a workload that does not fit holds up those behind it."""
    preemption: Preemption = field(default_factory=Preemption)
    """Whose workloads may be stopped to make room for this queue's."""
    flavor_fungibility: FlavorFungibility = field(default_factory=FlavorFungibility)
    """When to stop looking for a better flavor."""
    stop_policy: StopPolicy = "None"
    """Hold admits nothing new. HoldAndDrain also evicts what is running."""
    admission_scope: AdmissionScope | None = None
    admission_checks_strategy: NoAdmissionChecks = None
    concurrent_admission_policy: Annotated[Any, refused("concurrent admission is not supported; remove it")] = None

    def faults(self) -> Faults:
        yield from super().faults()
        for path, quota in self.quotas():
            if quota.lending_limit is not None and exceeds(quota.lending_limit, quota.nominal_quota, quota.name):
                yield Cause(f"{path}.lendingLimit", f"is above the nominalQuota; use at most {quota.nominal_quota}")
        if self.namespace_selector is None:
            yield Advice("namespaceSelector", "is absent, so nothing can be admitted; write {} for every namespace")


class ClusterQueueSpec(ClusterQueueFields):
    cohort_name: Name | None = None
    """The cohort in which this queue lends and borrows. It need not have a Cohort object."""

    def faults(self) -> Faults:
        yield from super().faults()
        yield from self.limit_faults("cohortName", self.cohort_name)


class QueueStatus(Status):
    pending_workloads: Count | None = None
    reserving_workloads: Count | None = None
    admitted_workloads: Count | None = None


class ClusterQueue(Resource, kw_only=True):
    """A team's quota, and its rules for borrowing and preemption."""

    metadata: QueueMeta
    spec: ClusterQueueSpec = field(default_factory=ClusterQueueSpec)
    status: QueueStatus | None = None


class LocalQueueSpec(Model):
    cluster_queue: Name
    """The ClusterQueue whose quota is used. It cannot change."""
    stop_policy: StopPolicy = "None"
    fair_sharing: FairSharing | None = None


class LocalQueue(Resource, kw_only=True):
    """The queue that a namespace's jobs name, with the label kueue.x-k8s.io/queue-name."""

    spec: LocalQueueSpec
    status: QueueStatus | None = None

    @staticmethod
    def update_faults(new: Json, old: Json) -> Faults:
        return frozen(new, old, "spec.clusterQueue", "once set; delete the LocalQueue and create it again")


class WorkloadPriorityClass(Resource, kw_only=True):
    """A named priority, which jobs choose with the label kueue.x-k8s.io/priority-class."""

    value: Int32
    """Higher is more urgent."""
    description: Annotated[str, Meta(max_length=2048)] | None = None
