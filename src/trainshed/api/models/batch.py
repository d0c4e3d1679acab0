"""The Job of `batch/v1`, whose spec is also the inner template of a JobSet."""

from typing import Annotated, Literal

from msgspec import Meta

from trainshed.api.errors import Cause
from trainshed.api.model import Faults, Model, matching
from trainshed.api.models import job
from trainshed.api.models.extensions import JobMeta
from trainshed.api.models.meta import NAME, NAME_RULE, Count, DnsLabel, Int32, LabelSelector, Positive, Resource, Status
from trainshed.api.models.pod import PodTemplate
from trainshed.api.objects import Json


class ExitCodes(Model):
    operator: Literal["In", "NotIn"]
    values: Annotated[list[Int32], Meta(min_length=1, max_length=255)]
    container_name: DnsLabel | None = None


class PodCondition(Model):
    type: str
    status: Literal["True", "False", "Unknown"] | None = None


class PodFailureRule(Model):
    action: Literal["FailJob", "FailIndex", "Ignore", "Count"]
    on_exit_codes: ExitCodes | None = None
    on_pod_conditions: list[PodCondition] | None = None

    def faults(self) -> Faults:
        if bool(self.on_exit_codes) == bool(self.on_pod_conditions):
            yield Cause("", "needs exactly one of onExitCodes and onPodConditions")


class PodFailurePolicy(Model):
    rules: Annotated[list[PodFailureRule], Meta(max_length=20)]


class SuccessRule(Model):
    succeeded_count: Positive | None = None
    succeeded_indexes: str | None = None


class SuccessPolicy(Model):
    rules: Annotated[list[SuccessRule], Meta(min_length=1, max_length=20)]


class JobSpec(Model):
    template: PodTemplate
    parallelism: job.PodCount | None = None
    """How many pods run at once."""
    completions: job.PodCount | None = None
    """How many pods have to succeed."""
    completion_mode: Literal["NonIndexed", "Indexed"] | None = None
    backoff_limit: Count | None = None
    """How many times the pods are restarted, all together, after a failure."""
    backoff_limit_per_index: Count | None = None
    max_failed_indexes: Count | None = None
    pod_failure_policy: PodFailurePolicy | None = None
    pod_replacement_policy: Literal["TerminatingOrFailed", "Failed"] | None = None
    success_policy: SuccessPolicy | None = None
    active_deadline_seconds: Positive | None = None
    ttl_seconds_after_finished: Count | None = None
    suspend: bool | None = None
    selector: LabelSelector | None = None
    manual_selector: bool | None = None
    managed_by: Annotated[str, job.managed_by("kubernetes.io/job-controller")] | None = None


class BatchMeta(JobMeta):
    name: Annotated[str, matching(NAME, NAME_RULE, 63)] | None = None


class JobStatus(Status):
    active: Count | None = None
    succeeded: Count | None = None
    failed: Count | None = None


class Job(Resource, kw_only=True):
    """Pods that run to completion. They are admitted, stopped and restarted as one gang."""

    metadata: BatchMeta
    spec: JobSpec
    status: JobStatus | None = None

    def faults(self) -> Faults:
        if self.spec.template.spec.restart_policy == "Always":
            yield Cause(
                "spec.template.spec.restartPolicy", "Always would never let the job end; use Never or OnFailure"
            )

    @staticmethod
    def update_faults(new: Json, old: Json) -> Faults:
        return job.edit_faults(new, old)
