"""Kubeflow Trainer's runtimes (`trainer.kubeflow.org/v1alpha1`), with the fields of every release."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, UnsetType, field

from trainshed.api.errors import Cause
from trainshed.api.model import Faults, Model, distinct, matching
from trainshed.api.models import job
from trainshed.api.models.batch import JobSpec
from trainshed.api.models.meta import Count, DnsLabel, HostLabel, Positive, Resource, TemplateMeta
from trainshed.api.models.volumes import ClaimTemplate, OuterPath
from trainshed.api.objects import Json
from trainshed.api.shapes import shape_of

ProcessCount = (
    Positive | Annotated[str, matching(r"auto|cpu|gpu|[1-9][0-9]{0,8}", "auto, cpu, gpu or a number above 0")]
)


class Dependency(Model):
    name: DnsLabel
    status: Literal["Ready", "Complete"]


class JobTemplate(Model):
    spec: JobSpec
    metadata: TemplateMeta | None = None


class ReplicatedJob(Model):
    name: DnsLabel
    template: JobTemplate
    replicas: job.PodCount = 1
    """How many Jobs are made from the template."""
    depends_on: Annotated[list[Dependency], Meta(max_length=5), distinct("name")] | None = None
    """Earlier jobs that have to be ready or complete before this one starts."""
    group_name: DnsLabel | None = None


class Network(Model):
    enable_dns_hostnames: bool | None = field(name="enableDNSHostnames", default=None)
    publish_not_ready_addresses: bool | None = None
    subdomain: HostLabel | None = None


class SuccessPolicy(Model):
    operator: Literal["All", "Any"] = "All"
    target_replicated_jobs: list[DnsLabel] | None = None


class FailureRule(Model):
    action: Literal[
        "FailJobSet",
        "RestartJobSet",
        "RestartJobSetAndIgnoreMaxRestarts",
        "RestartJob",
        "RestartJobAndIgnoreMaxRestarts",
    ]
    name: str | None = None
    on_job_failure_reasons: list[str] | None = None
    on_job_failure_message_patterns: list[str] | None = None
    target_replicated_jobs: list[DnsLabel] | None = None


class FailurePolicy(Model):
    max_restarts: Count | None = None
    restart_strategy: Literal["Recreate", "BlockingRecreate", "InPlaceRestart"] | None = None
    rules: list[FailureRule] | None = None
    """The first that matches a failure decides what is done about it."""

    def stored(self, doc: Json) -> Json:
        # JobSet names the rules that have no name, and the SDK cannot read one without.
        for index, rule in enumerate(doc.get("rules", ())):
            rule.setdefault("name", f"failurePolicyRule{index}")
        return doc


class StartupPolicy(Model):
    startup_policy_order: Literal["AnyOrder", "InOrder"]


class Coordinator(Model):
    replicated_job: DnsLabel
    job_index: Count | None = None
    pod_index: Count | None = None


class Retention(Model):
    when_deleted: Literal["Delete", "Retain"] = "Delete"


class VolumeClaimPolicy(Model):
    templates: Annotated[list[ClaimTemplate], Meta(max_length=50)] | None = None
    retention_policy: Retention | None = None


class JobSetSpec(Model):
    replicated_jobs: Annotated[list[ReplicatedJob], Meta(min_length=1), distinct("name")]
    """The job's roles, such as `node`, `launcher` and `dataset-initializer`."""
    network: Network | None = None
    success_policy: SuccessPolicy | None = None
    """Which of the replicated jobs have to succeed. If absent, all of them."""
    failure_policy: FailurePolicy | None = None
    startup_policy: StartupPolicy | None = None
    coordinator: Coordinator | None = None
    volume_claim_policies: Annotated[list[VolumeClaimPolicy], Meta(max_length=50)] | None = None
    ttl_seconds_after_finished: Count | None = None
    """How long after the job's end its pods are removed. The TrainJob stays."""
    suspend: bool | None = None
    managed_by: Annotated[str, job.managed_by("jobset.sigs.k8s.io/jobset-controller")] | None = None

    def faults(self) -> Faults:
        in_order = self.startup_policy and self.startup_policy.startup_policy_order == "InOrder"
        if in_order and any(replicated.depends_on for replicated in self.replicated_jobs):
            yield Cause("startupPolicy", "InOrder cannot be combined with dependsOn; keep one of the two")


class JobSetTemplate(Model):
    spec: JobSetSpec
    metadata: TemplateMeta | None = None


class ElasticPolicy(Model):
    min_nodes: job.PodCount | None = None
    max_nodes: job.PodCount | None = None
    max_restarts: Count | None = None
    metrics: list[Json] | None = None


class InjectionTarget(Model):
    job_name: DnsLabel
    container_names: Annotated[list[DnsLabel], Meta(min_length=1, max_length=8)]


class EnvInjection(Model):
    targets: Annotated[list[InjectionTarget], Meta(max_length=16)] | None = None


class Torch(Model):
    num_proc_per_node: ProcessCount | None = None
    """Used when the job gives none."""
    elastic_policy: ElasticPolicy | None = None
    env_injection: EnvInjection | None = None
    """Other containers that also get torchrun's variables."""


class Mpi(Model):
    num_proc_per_node: Positive = 1
    """Slots on each host."""
    mpi_implementation: Literal["OpenMPI"] = "OpenMPI"
    ssh_auth_mount_path: OuterPath = "/root/.ssh"
    run_launcher_as_node: bool = False
    """Whether the launcher trains too, and counts as one of the nodes."""


class Flux(Model):
    num_proc_per_node: Positive = 1


class NoSettings(Model):
    pass


class MLPolicy(Model):
    num_nodes: job.PodCount | None = None
    """Used when the job gives none. If absent, 1."""
    torch: Torch | UnsetType | None = UNSET
    """Gives each node torchrun's PET_ variables."""
    mpi: Mpi | UnsetType | None = UNSET
    """Gives the launcher a host file and a way to reach the nodes."""
    jax: NoSettings | UnsetType | None = UNSET
    xgboost: NoSettings | UnsetType | None = UNSET
    flux: Flux | UnsetType | None = UNSET

    def chosen(self) -> list[str]:
        """A bare `torch:` is null in YAML. It still chooses that policy, unless another is written out."""
        policies = {name: getattr(self, name) for name in ("torch", "mpi", "jax", "xgboost", "flux")}
        written = [name for name, policy in policies.items() if policy]
        return written or [name for name, policy in policies.items() if policy is None]

    def faults(self) -> Faults:
        if len(self.chosen()) > 1:
            yield Cause("", f"has {' and '.join(self.chosen())}; keep one policy")
        if self.num_nodes and isinstance(self.torch, Torch) and self.torch.elastic_policy:
            yield Cause("numNodes", "cannot be combined with torch.elasticPolicy; keep one of the two")

    def stored(self, doc: Json) -> Json:
        for name in self.chosen():
            doc.setdefault(name, dict(shape_of(MLPolicy).fields[name].defaults))
        return doc


class Coscheduling(Model):
    schedule_timeout_seconds: Count = 60


class NetworkTopology(Model):
    mode: Literal["hard", "soft"] = "hard"
    highest_tier_allowed: Count = 1


class Volcano(Model):
    network_topology: NetworkTopology | None = None


class PodGroupPolicy(Model):
    coscheduling: Coscheduling | None = None
    volcano: Volcano | None = None


class RuntimeSpec(Model):
    template: JobSetTemplate
    """A JobSet: the pods that a TrainJob's settings are merged into."""
    ml_policy: MLPolicy | None = None
    """The framework whose variables and files the pods get."""
    pod_group_policy: PodGroupPolicy | None = None
    """Asks for gang scheduling, which every job gets here in any case."""


class Runtime(Resource, kw_only=True):
    """A template for TrainJobs. A job keeps its runtime as it was at submission."""

    spec: RuntimeSpec
