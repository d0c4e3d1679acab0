"""The kinds of Kubeflow's Training Operator and MPI Operator."""

from typing import Literal

from msgspec import field

from trainshed.api.model import Model
from trainshed.api.models.batch import AnyJob
from trainshed.api.models.meta import Amounts, Count, Port, Positive
from trainshed.api.models.pod import PodTemplate
from trainshed.api.models.runtime import Processes
from trainshed.api.objects import Json

CleanPodPolicy = Literal["None", "Running", "All"]


class Replicas(Model):
    template: PodTemplate
    replicas: Count | None = None
    restart_policy: Literal["Always", "OnFailure", "Never", "ExitCode"] | None = None
    """Whether a failure restarts the gang. Under ExitCode, only a code of 128 or more does."""


class SchedulingPolicy(Model):
    min_available: Count | None = None
    min_resources: Amounts | None = None
    queue: str | None = None
    priority_class: str | None = None
    schedule_timeout_seconds: Count | None = None


class RunPolicy(Model):
    clean_pod_policy: CleanPodPolicy | None = None
    ttl_seconds_after_finished: Count | None = None
    active_deadline_seconds: Positive | None = None
    backoff_limit: Count | None = None
    """How many times the whole gang restarts after a failure."""
    scheduling_policy: SchedulingPolicy | None = None
    suspend: bool | None = None
    managed_by: str | None = None


class Spec(Model, kw_only=True):
    run_policy: RunPolicy | None = None


class RendezvousOption(Model):
    key: str
    value: str | None = None


class ElasticPolicy(Model):
    min_replicas: Positive | None = None
    max_replicas: Positive | None = None
    rdzv_backend: Literal["c10d", "etcd", "etcd-v2"] | None = None
    rdzv_host: str | None = None
    rdzv_port: Port | None = None
    rdzv_id: str | None = None
    rdzv_conf: list[RendezvousOption] | None = None
    standalone: bool | None = None
    processes: Positive | None = field(name="nProcPerNode", default=None)
    max_restarts: Count | None = None
    metrics: list[Json] | None = None


class PyTorchSpec(Spec):
    pytorch_replica_specs: dict[str, Replicas]
    """By role: Master and Worker."""
    nproc_per_node: Processes | None = None
    elastic_policy: ElasticPolicy | None = None
    """The job starts with as many workers in this range as there is room for."""


class PyTorchJob(AnyJob):
    """Distributed PyTorch, as Training Operator describes it."""

    spec: PyTorchSpec


class TFSpec(Spec):
    tf_replica_specs: dict[str, Replicas]
    """By role: Chief or Master, PS, Worker and Evaluator."""
    success_policy: Literal["", "AllWorkers"] | None = None
    enable_dynamic_worker: bool | None = None


class TFJob(AnyJob):
    """Distributed TensorFlow, as Training Operator describes it."""

    spec: TFSpec


class XGBoostSpec(Spec):
    xgb_replica_specs: dict[str, Replicas]
    """By role: Master and Worker."""


class XGBoostJob(AnyJob):
    """Distributed XGBoost, as Training Operator describes it."""

    spec: XGBoostSpec


class JAXSpec(Spec):
    jax_replica_specs: dict[str, Replicas]
    """One role: Worker."""


class JAXJob(AnyJob):
    """Distributed JAX, as Training Operator describes it."""

    spec: JAXSpec


class MPISpec(Spec):
    mpi_replica_specs: dict[str, Replicas]
    """By role: Launcher and Worker."""
    slots_per_worker: Positive | None = None
    main_container: str | None = None
    clean_pod_policy: CleanPodPolicy | None = None
    ssh_auth_mount_path: str | None = None
    mpi_implementation: Literal["OpenMPI", "Intel", "MPICH"] | None = None
    run_launcher_as_worker: bool | None = None
    launcher_creation_policy: Literal["AtStartup", "WaitForWorkersReady"] | None = None


class MPIJob(AnyJob):
    """An mpirun and its workers, as Training Operator (v1) or MPI Operator (v2beta1) describes them."""

    spec: MPISpec
