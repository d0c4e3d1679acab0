"""The older Kubeflow kinds (`kubeflow.org`): one for each framework, with a pod template for each role."""

from typing import Annotated, Literal

from msgspec import Meta, field

from trainshed.api import keys
from trainshed.api.errors import Cause
from trainshed.api.model import Faults, Model
from trainshed.api.models import job
from trainshed.api.models.extensions import JobMeta
from trainshed.api.models.meta import Amounts, Count, Port, Positive, Resource, Status, Text
from trainshed.api.models.pod import PodTemplate
from trainshed.api.models.runtime import ProcessCount
from trainshed.api.models.volumes import OuterPath
from trainshed.api.objects import Json, with_annotations

CleanPodPolicy = Literal["None", "Running", "All", ""]
Manager = Annotated[str, job.managed_by("kubeflow.org/training-operator", "kubeflow.org/mpi-operator")]


class ReplicaSpec(Model):
    template: PodTemplate
    replicas: job.PodCountOrNone | None = None
    """How many pods have this role."""
    restart_policy: Literal["Always", "OnFailure", "Never", "ExitCode", ""] | None = None
    """Whether a failure restarts the gang. ExitCode restarts it only for codes of 128 and above."""


Roles = Annotated[dict[str, ReplicaSpec], Meta(min_length=1)]


class SchedulingPolicy(Model):
    min_available: Count | None = None
    min_resources: Amounts | None = None
    queue: str | None = None
    priority_class: str | None = None
    schedule_timeout_seconds: Count | None = None


class RunPolicy(Model):
    backoff_limit: Count | None = None
    """How many times the gang restarts after a failure."""
    active_deadline_seconds: Positive | None = None
    ttl_seconds_after_finished: Count | None = None
    """How long after its end the job is deleted."""
    clean_pod_policy: CleanPodPolicy | None = None
    scheduling_policy: SchedulingPolicy | None = None
    suspend: bool = False
    managed_by: Manager | None = None


class Spec(Model, kw_only=True):
    run_policy: RunPolicy = field(default_factory=RunPolicy)


class JobStatus(Status):
    replica_statuses: dict[str, Json] | None = None


class Job(Resource, kw_only=True):
    metadata: JobMeta
    status: JobStatus | None = None

    @staticmethod
    def update_faults(new: Json, old: Json) -> Faults:
        return job.edit_faults(new, old)


class Setting(Model):
    key: Text
    value: Text


class ElasticPolicy(Model):
    min_replicas: job.PodCount | None = None
    """The job starts with as many workers as fit, down to this."""
    max_replicas: job.PodCount | None = None
    max_restarts: Count | None = None
    n_proc_per_node: Positive | None = None
    rdzv_backend: Literal["c10d", "etcd", "etcd-v2"] | None = None
    rdzv_host: Text | None = None
    rdzv_port: Port | None = None
    rdzv_id: Text | None = None
    rdzv_conf: list[Setting] | None = None
    standalone: bool | None = None
    metrics: list[Json] | None = None

    def faults(self) -> Faults:
        if self.min_replicas and self.max_replicas and self.min_replicas > self.max_replicas:
            yield Cause("minReplicas", f"is above maxReplicas; use at most {self.max_replicas}")


class PyTorchSpec(Spec):
    pytorch_replica_specs: Roles
    """Master (one, optional) and Worker."""
    nproc_per_node: ProcessCount | None = None
    elastic_policy: ElasticPolicy | None = None

    def stored(self, doc: Json) -> Json:
        return doc | {"nprocPerNode": str(self.nproc_per_node)} if self.nproc_per_node else doc


class PyTorchJob(Job, kw_only=True):
    """Distributed PyTorch, in the form that Kubeflow's Training Operator takes."""

    spec: PyTorchSpec


class TFSpec(Spec):
    tf_replica_specs: Roles
    """Chief or Master, PS, Worker and Evaluator."""
    success_policy: Literal["AllWorkers", ""] | None = None
    enable_dynamic_worker: bool | None = None


class TFJob(Job, kw_only=True):
    """Distributed TensorFlow. Each pod finds the others in TF_CONFIG."""

    spec: TFSpec


class XGBoostSpec(Spec):
    xgb_replica_specs: Roles
    """Master (one) and Worker."""


class XGBoostJob(Job, kw_only=True):
    """Distributed XGBoost, in the form that Kubeflow's Training Operator takes."""

    spec: XGBoostSpec


class JAXSpec(Spec):
    jax_replica_specs: Roles
    """Worker."""


class JAXJob(Job, kw_only=True):
    """Distributed JAX, in the form that Kubeflow's Training Operator takes."""

    spec: JAXSpec


class MPISpec(Spec):
    """Both versions are stored as v1, so v1 has the fields of both."""

    mpi_replica_specs: Roles
    """Launcher (one) and Worker."""
    slots_per_worker: Positive = 1
    main_container: str | None = None
    clean_pod_policy: CleanPodPolicy | None = None
    mpi_implementation: Literal["OpenMPI", "Intel", "MPICH"] | None = None
    ssh_auth_mount_path: OuterPath | None = None
    run_launcher_as_worker: bool | None = None
    launcher_creation_policy: Literal["AtStartup", "WaitForWorkersReady"] | None = None


class MPIJob(Job, kw_only=True):
    """A launcher that runs mpirun, and the workers that it starts processes on."""

    spec: MPISpec

    def faults(self) -> Faults:
        is_v2 = self.api_version.endswith("v2beta1") or keys.MPI_VERSION in (self.metadata.annotations or {})
        only_v1 = {"mainContainer": self.spec.main_container, "cleanPodPolicy": self.spec.clean_pod_policy}
        only_v2 = {
            "mpiImplementation": self.spec.mpi_implementation,
            "sshAuthMountPath": self.spec.ssh_auth_mount_path,
            "runLauncherAsWorker": self.spec.run_launcher_as_worker,
            "launcherCreationPolicy": self.spec.launcher_creation_policy,
        }
        foreign, home = (only_v1, "v1") if is_v2 else (only_v2, "v2beta1")
        for key, value in foreign.items():
            if value is not None:
                yield Cause(
                    f"spec.{key}", f"is a field of kubeflow.org/{home} alone; use that apiVersion, or remove it"
                )

    def stored(self, doc: Json) -> Json:
        return with_annotations(doc, {keys.MPI_VERSION: "v2beta1"}) if self.api_version.endswith("v2beta1") else doc
