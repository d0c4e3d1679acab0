"""The ResourcePool (`trainshed.dev/v1alpha1`): some machines, and how work is ordered and placed on them."""

from typing import Annotated, Literal

from msgspec import Meta, field

from trainshed.api import keys, quantity
from trainshed.api.errors import Cause
from trainshed.api.model import Faults, Model, checked, distinct, parsed_by, repeats
from trainshed.api.models.meta import (
    Count,
    DnsLabel,
    Duration,
    Labels,
    Name,
    ObjectMeta,
    Positive,
    Quantity,
    Reference,
    Resource,
    Status,
    Text,
)
from trainshed.api.models.pod import ContainerSecurityContext, EnvVar
from trainshed.api.models.provisioner import Provisioner, ProvisionerStatus
from trainshed.api.models.volumes import Volume, VolumeMount

_UNIQUE = checked(lambda entries: repeats((f"[{i}]", str(entry)) for i, entry in enumerate(entries)))


class PoolScheduler(Model):
    type: Literal["Priority", "FairShare", "RoundRobin"] = "Priority"
    preemption: bool | None = None
    """Under Priority: whether a job stops less urgent ones to start. By default it does not."""
    default_priority: Name | None = None
    """Under Priority: the WorkloadPriorityClass of a job that names none."""
    max_slots: Positive | None = None
    """Under FairShare: the most GPUs that one group of jobs may hold. A group may ask for a lower cap."""

    def faults(self) -> Faults:
        for key, value, policy in (
            ("preemption", self.preemption, "Priority"),
            ("defaultPriority", self.default_priority, "Priority"),
            ("maxSlots", self.max_slots, "FairShare"),
        ):
            if value is not None and self.type != policy:
                yield Cause(key, f"has no meaning with the type {self.type}; remove it, or use {policy}")


class PoolPlacement(Model):
    fitting_policy: Literal["Best", "Worst"] = "Best"
    """Best packs pods onto the fullest nodes that have room. Worst spreads them over the emptiest."""


class TaskDefaults(Model):
    """What a job gets where it says nothing itself."""

    image: Text | None = None
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    image_pull_secrets: list[Reference] | None = None
    working_dir: Text | None = None
    env: Annotated[list[EnvVar], distinct("name")] | None = None
    volumes: Annotated[list[Volume], distinct("name")] | None = None
    volume_mounts: Annotated[list[VolumeMount], distinct("mount_path")] | None = None
    security_context: ContainerSecurityContext | None = None
    host_network: bool | None = None
    shared_memory: Annotated[Quantity, parsed_by(lambda amount: quantity.parse(amount, "memory"))] | None = None
    """The size of /dev/shm."""
    grace: Duration | None = None
    """How long the pods get to stop."""

    def faults(self) -> Faults:
        names = {volume.name for volume in self.volumes or ()}
        for index, mount in enumerate(self.volume_mounts or ()):
            if mount.name not in names:
                yield Cause(f"volumeMounts[{index}].name", f'there is no volume "{mount.name}"; add it to volumes')


class ResourcePoolSpec(Model):
    description: Annotated[str, Meta(max_length=2048)] | None = None
    node_selector: Annotated[Labels, Meta(max_length=8)] | None = None
    """The pool's nodes are those that have all of these labels; `{}` takes every node that no other pool has.
    If absent, they are those labelled trainshed.dev/pool with the pool's name."""
    gpus: Annotated[list[Count | str], Meta(min_length=1), _UNIQUE] | None = None
    """On one machine, instead of nodes: the pool's GPUs, each by index or UUID."""
    scheduler: PoolScheduler = field(default_factory=PoolScheduler)
    placement: PoolPlacement = field(default_factory=PoolPlacement)
    max_aux_per_node: Count = 100
    """How many of the pool's pods without GPUs one node may run."""
    task_defaults: TaskDefaults | None = None
    default_for: Annotated[list[Literal["Compute", "Aux"]], _UNIQUE] | None = None
    """The pool gets the jobs that name no pool and no queue: Compute those with GPUs, Aux those without."""
    namespaces: Annotated[list[DnsLabel], Meta(min_length=1), _UNIQUE] | None = None
    """Only these may use the pool. If absent, all may."""
    cohort_name: Name | None = None
    """Pools in one cohort lend each other what is idle, and take it back by preemption."""
    fallback: Annotated[list[DnsLabel], Meta(max_length=16), _UNIQUE] | None = None
    """Other pools on which this one's jobs run when it has no room, tried in this order."""
    gang_scheduler: Literal["yunikorn", "coscheduling", "volcano"] | None = None
    """On Kubernetes: the scheduler that picks the nodes, once a job has quota."""
    provisioner: Provisioner | None = None
    """On Kubernetes: how the pool grows and shrinks."""

    def faults(self) -> Faults:
        others = {"nodeSelector": self.node_selector, "provisioner": self.provisioner}
        for key, value in (others | {"gangScheduler": self.gang_scheduler}).items() if self.gpus else ():
            if value is not None:
                yield Cause(key, "is for a pool of whole nodes; remove it, or remove gpus")
        if self.provisioner and self.node_selector == {}:
            yield Cause("nodeSelector", "must tell the pool's own machines from others; give a label, or remove it")
        if self.provisioner and self.gang_scheduler:
            yield Cause("gangScheduler", "hides which gangs wait for nodes, so the pool would never grow; remove it")
        if "Aux" in (self.default_for or ()) and not self.max_aux_per_node:
            yield Cause("maxAuxPerNode", "is 0, so no job without GPUs could run; raise it, or take Aux off defaultFor")
        if self.cohort_name == keys.SHARED:
            yield Cause("cohortName", f'"{keys.SHARED}" is the cohort of the team queues; choose another name')


class ResourcePoolStatus(Status):
    nodes: Count | None = None
    gpus: Count | None = None
    """Those that the pool has now."""
    provisioner: ProvisionerStatus | None = None


class PoolMeta(ObjectMeta):
    name: DnsLabel | None = None


class ResourcePool(Resource, kw_only=True):
    """Some machines, or some of one machine's GPUs, with a queue and a policy of their own."""

    metadata: PoolMeta
    spec: ResourcePoolSpec = field(default_factory=ResourcePoolSpec)
    status: ResourcePoolStatus | None = None

    def faults(self) -> Faults:
        if self.metadata.name == keys.SHARED:
            yield Cause("metadata.name", f'"{keys.SHARED}" is the flavor of the team queues; choose another name')
        if self.metadata.name in (self.spec.fallback or ()):
            yield Cause("spec.fallback", "lists the pool itself, which is always tried first; remove that entry")
