"""Which model describes each kind, in each of its versions."""

from functools import cache
from typing import Any, cast

import msgspec

from trainshed.api import kinds
from trainshed.api.model import Model
from trainshed.api.models import batch, core, kubeflow, pool, queues, runtime, trainjob, v1beta1, workload
from trainshed.api.models.meta import Resource
from trainshed.api.objects import Json

_STORED: dict[kinds.Kind, type[Resource]] = {
    kinds.NAMESPACE: core.Namespace,
    kinds.NODE: core.Node,
    kinds.POD: core.Pod,
    kinds.SECRET: core.Secret,
    kinds.CONFIG_MAP: core.ConfigMap,
    kinds.SERVICE: core.Service,
    kinds.VOLUME_CLAIM: core.PersistentVolumeClaim,
    kinds.EVENT: core.Event,
    kinds.PRIORITY_CLASS: core.PriorityClass,
    kinds.RESOURCE_FLAVOR: queues.ResourceFlavor,
    kinds.TOPOLOGY: queues.Topology,
    kinds.COHORT: queues.Cohort,
    kinds.RESOURCE_POOL: pool.ResourcePool,
    kinds.CLUSTER_QUEUE: queues.ClusterQueue,
    kinds.LOCAL_QUEUE: queues.LocalQueue,
    kinds.WORKLOAD_PRIORITY_CLASS: queues.WorkloadPriorityClass,
    kinds.WORKLOAD: workload.Workload,
    kinds.CLUSTER_TRAINING_RUNTIME: runtime.Runtime,
    kinds.TRAINING_RUNTIME: runtime.Runtime,
    kinds.TRAIN_JOB: trainjob.TrainJob,
    kinds.PYTORCH_JOB: kubeflow.PyTorchJob,
    kinds.TF_JOB: kubeflow.TFJob,
    kinds.XGBOOST_JOB: kubeflow.XGBoostJob,
    kinds.JAX_JOB: kubeflow.JAXJob,
    kinds.MPI_JOB: kubeflow.MPIJob,
    kinds.BATCH_JOB: batch.Job,
}
_OLDER: dict[tuple[kinds.Kind, str], type[Resource]] = {
    (kinds.CLUSTER_QUEUE, "v1beta1"): v1beta1.ClusterQueue,
    (kinds.LOCAL_QUEUE, "v1beta1"): v1beta1.LocalQueue,
    (kinds.WORKLOAD, "v1beta1"): v1beta1.Workload,
}


def model_of(kind: kinds.Kind, version: str = "") -> type[Resource]:
    """With no version, the stored one's."""
    return _OLDER.get((kind, version)) or _STORED[kind]


@cache
def status_model_of(kind: kinds.Kind, version: str) -> type[Model]:
    """The two parts of a document that a write to its status reads."""
    status = next(field.type for field in msgspec.structs.fields(model_of(kind, version)) if field.name == "status")
    fields: list[tuple[str, Any, None]] = [("metadata", Json | None, None), ("status", status, None)]
    return cast(type[Model], msgspec.defstruct("StatusWrite", fields, bases=(Model,)))
