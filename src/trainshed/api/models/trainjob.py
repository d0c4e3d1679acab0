"""Kubeflow Trainer's TrainJob (`trainer.kubeflow.org/v1alpha1`), with the fields of every release."""

from typing import Annotated, Literal

from msgspec import Meta

from trainshed.api import keys
from trainshed.api.changes import edits, frozen
from trainshed.api.errors import Cause
from trainshed.api.model import Faults, Model, distinct, matching
from trainshed.api.models import job
from trainshed.api.models.extensions import JobMeta
from trainshed.api.models.meta import (
    NAME,
    Annotations,
    Count,
    DnsLabel,
    Labels,
    Name,
    Positive,
    Reference,
    Resource,
    Status,
    TemplateMeta,
    Text,
    Time,
)
from trainshed.api.models.pod import ContainerPatch, EnvVar, PodFields, Resources
from trainshed.api.models.runtime import ProcessCount
from trainshed.api.objects import Json, dig, with_annotations

_CONTROLLER = "trainer.kubeflow.org/trainjob-controller"
_PATCH_FIELDS = ("podSpecOverrides", "podTemplateOverrides", "runtimePatches")

Env = Annotated[list[EnvVar], Meta(max_length=128), distinct("name")]
Words = Annotated[list[Text], Meta(max_length=128)]
Uri = Annotated[str, matching(r"(?:[A-Za-z][A-Za-z0-9+.-]*://[^\x00\n]+)?", "a URI, as in hf://org/name", 2048)]
Manager = Annotated[str, matching(rf"{NAME}/[-A-Za-z0-9/._~%!$&'()*+,;=:]+", "a domain and a path: acme.io/me", 253)]


class RuntimeRef(Model):
    name: Name
    kind: Literal["ClusterTrainingRuntime", "TrainingRuntime"] = "ClusterTrainingRuntime"
    """A TrainingRuntime has to be in the job's namespace."""
    api_group: Literal["trainer.kubeflow.org"] = "trainer.kubeflow.org"


class Trainer(Model):
    image: Annotated[str, Meta(max_length=500)] | None = None
    command: Words | None = None
    """Replaces the runtime's command, and leaves its args."""
    args: Words | None = None
    env: Env | None = None
    """Added to the runtime's variables, and wins over them."""
    num_nodes: job.PodCount | None = None
    """How many pods train together."""
    num_proc_per_node: ProcessCount | None = None
    """Processes in each pod. If absent, one for each GPU, or else for each CPU."""
    resources_per_node: Resources | None = None
    """What each pod gets, as in `limits: {nvidia.com/gpu: 2}`."""


class Download(Model):
    storage_uri: Uri | None = None
    """Where to fetch it from, such as hf://org/name or s3://bucket/path."""
    env: Env | None = None
    secret_ref: Reference | None = None
    """A Secret whose keys become the initializer's variables."""


class Initializer(Model):
    dataset: Download | None = None
    model: Download | None = None


class PodSpecPatch(PodFields):
    containers: Annotated[list[ContainerPatch], distinct("name")] | None = None
    init_containers: Annotated[list[ContainerPatch], distinct("name")] | None = None


class PodTemplatePatch(Model):
    metadata: TemplateMeta | None = None
    spec: PodSpecPatch | None = None


class PodSpecOverride(PodSpecPatch, kw_only=True):
    target_jobs: Annotated[list[Reference], Meta(min_length=1)]


class PodTemplateOverride(PodTemplatePatch, kw_only=True):
    target_jobs: Annotated[list[Reference], Meta(min_length=1)]


class JobSpecPatch(Model):
    template: PodTemplatePatch | None = None


class JobTemplatePatch(Model):
    metadata: TemplateMeta | None = None
    spec: JobSpecPatch | None = None


class ReplicatedJobPatch(Model):
    name: DnsLabel
    template: JobTemplatePatch | None = None


class JobSetSpecPatch(Model):
    replicated_jobs: Annotated[list[ReplicatedJobPatch], Meta(max_length=100), distinct("name")] | None = None


class JobSetPatch(Model):
    metadata: TemplateMeta | None = None
    spec: JobSetSpecPatch | None = None


class RuntimeSpecPatch(Model):
    template: JobSetPatch | None = None


class RuntimePatch(Model):
    manager: Manager
    """Who wrote the patch. Each manager has one."""
    time: Time | None = None
    training_runtime_spec: RuntimeSpecPatch | None = None


class TrainJobSpec(Model):
    runtime_ref: RuntimeRef
    """The runtime that this job fills in."""
    trainer: Trainer | None = None
    """What to run, on how many nodes, with what resources."""
    initializer: Initializer | None = None
    """Data and a model to fetch before training starts."""
    runtime_patches: Annotated[list[RuntimePatch], Meta(max_length=16), distinct("manager")] | None = None
    """Changes to the runtime's pods, applied in order."""
    pod_template_overrides: list[PodTemplateOverride] | None = None
    """Trainer 2.1's form of runtimePatches."""
    pod_spec_overrides: list[PodSpecOverride] | None = None
    """Trainer 2.0's form of runtimePatches."""
    labels: Labels | None = None
    annotations: Annotations | None = None
    suspend: bool = False
    """Changing it to true stops and holds the job, and to false releases it. At creation it only means "queue me"."""
    active_deadline_seconds: Positive | None = None
    """The job fails if it has not finished in this time."""
    managed_by: Annotated[str, job.managed_by(_CONTROLLER)] = _CONTROLLER


class Metric(Model):
    name: Annotated[str, Meta(min_length=1, max_length=64)]
    value: Annotated[str, Meta(min_length=1, max_length=64)]


class TrainerStatus(Model):
    last_updated_time: Time
    progress_percentage: Annotated[int, Meta(ge=0, le=100)] | None = None
    estimated_remaining_seconds: Count | None = None
    metrics: Annotated[list[Metric], Meta(max_length=256)] | None = None


class TrainJobStatus(Status):
    jobs_status: list[Json] | None = None
    trainer_status: TrainerStatus | None = None
    """The progress that the training code last reported."""


class TrainJob(Resource, kw_only=True):
    """A training run: a runtime, and the few settings that differ from it."""

    metadata: JobMeta
    spec: TrainJobSpec
    status: TrainJobStatus | None = None

    def stored(self, doc: Json) -> Json:
        # The SDK reads `numProcPerNode` as an integer, and one job with a word there breaks its whole listing.
        trainer = doc["spec"].get("trainer", {})
        processes = trainer.get("numProcPerNode")
        if processes is None:
            return doc
        if str(processes).isdecimal():
            trainer["numProcPerNode"] = int(processes)
            doc["metadata"].get("annotations", {}).pop(keys.NUM_PROC_PER_NODE, None)
            return doc
        return with_annotations(doc, {keys.NUM_PROC_PER_NODE: trainer.pop("numProcPerNode")})

    @staticmethod
    def update_faults(new: Json, old: Json) -> Faults:
        yield from job.metadata_edit_faults(new, old)
        at_rest = (job.is_suspended(old) or job.is_suspended(new)) and not job.has_active_pods(old)
        for key in new["spec"] | old["spec"]:
            if key not in (*_PATCH_FIELDS, "suspend"):
                yield from frozen(new, old, f"spec.{key}", job.SUBMITTED)
            elif key in _PATCH_FIELDS and not at_rest:
                yield from frozen(new, old, f"spec.{key}", job.UNLESS_SUSPENDED)
            elif key in _PATCH_FIELDS:
                yield from _patch_edit_faults(f"spec.{key}", new["spec"].get(key, []), old["spec"].get(key, []))


def _patch_edit_faults(path: str, new: list[Json], old: list[Json]) -> Faults:
    """A suspended job's patches may come and go. In one that stays, only where the pods run may change."""
    before = {patch.get("manager", index): _pod_specs(patch) for index, patch in enumerate(old)}
    for index, patch in enumerate(new):
        was = before.get(patch.get("manager", index), {})
        for name, pod_spec in _pod_specs(patch).items():
            for edited in edits(pod_spec, was.get(name, pod_spec), "", but=job.SCHEDULING_FIELDS):
                message = f"{edited[1:]} is immutable; a patch can change only {', '.join(job.SCHEDULING_FIELDS)}"
                yield Cause(f"{path}[{index}]", message)


def _pod_specs(patch: Json) -> dict[str, Json]:
    if "targetJobs" in patch:
        pod_spec = {key: value for key, value in patch.get("spec", patch).items() if key != "targetJobs"}
        return {target["name"]: pod_spec for target in patch["targetJobs"]}
    jobs = dig(patch, "trainingRuntimeSpec", "template", "spec", "replicatedJobs", default=())
    return {entry["name"]: dig(entry, "template", "spec", "template", "spec", default={}) for entry in jobs}
