"""The kinds that Trainshed serves, and where each lives in the REST API."""

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True, eq=False)
class Kind:
    name: str
    plural: str
    group: str = ""
    versions: tuple[str, ...] = ("v1",)
    """Every version served. Objects are stored in the first."""
    namespaced: bool = True
    has_status: bool = False
    short_names: tuple[str, ...] = ()

    @cached_property
    def api_version(self) -> str:
        return f"{self.group}/{self.versions[0]}".lstrip("/")

    def path(self, namespace: str = "", name: str = "") -> str:
        """The URL of one object, of a namespace's objects, or of all of them."""
        root = "/apis" if self.group else "/api"
        scope = f"/namespaces/{namespace}" if namespace and self.namespaced else ""
        return f"{root}/{self.api_version}{scope}/{self.plural}/{name}".rstrip("/")

    def __repr__(self) -> str:
        return self.name


NAMESPACE = Kind("Namespace", "namespaces", namespaced=False, has_status=True, short_names=("ns",))
NODE = Kind("Node", "nodes", namespaced=False, has_status=True, short_names=("no",))
POD = Kind("Pod", "pods", has_status=True, short_names=("po",))
SECRET = Kind("Secret", "secrets")
CONFIG_MAP = Kind("ConfigMap", "configmaps", short_names=("cm",))
SERVICE = Kind("Service", "services", short_names=("svc",))
VOLUME_CLAIM = Kind("PersistentVolumeClaim", "persistentvolumeclaims", has_status=True, short_names=("pvc",))
EVENT = Kind("Event", "events", short_names=("ev",))
PRIORITY_CLASS = Kind("PriorityClass", "priorityclasses", "scheduling.k8s.io", namespaced=False, short_names=("pc",))

_KUEUE = ("kueue.x-k8s.io", ("v1beta2", "v1beta1"))
RESOURCE_FLAVOR = Kind("ResourceFlavor", "resourceflavors", *_KUEUE, namespaced=False, short_names=("rf",))
TOPOLOGY = Kind("Topology", "topologies", *_KUEUE, namespaced=False, short_names=("topo",))
COHORT = Kind("Cohort", "cohorts", *_KUEUE, namespaced=False, has_status=True, short_names=("co",))
CLUSTER_QUEUE = Kind("ClusterQueue", "clusterqueues", *_KUEUE, namespaced=False, has_status=True, short_names=("cq",))
LOCAL_QUEUE = Kind("LocalQueue", "localqueues", *_KUEUE, has_status=True, short_names=("lq",))
WORKLOAD_PRIORITY_CLASS = Kind(
    "WorkloadPriorityClass", "workloadpriorityclasses", *_KUEUE, namespaced=False, short_names=("wpc",)
)
WORKLOAD = Kind("Workload", "workloads", *_KUEUE, has_status=True, short_names=("kwl",))

RESOURCE_POOL = Kind(
    "ResourcePool",
    "resourcepools",
    "trainshed.dev",
    ("v1alpha1",),
    namespaced=False,
    has_status=True,
    short_names=("rp",),
)

_TRAINER = ("trainer.kubeflow.org", ("v1alpha1",))
CLUSTER_TRAINING_RUNTIME = Kind("ClusterTrainingRuntime", "clustertrainingruntimes", *_TRAINER, namespaced=False)
TRAINING_RUNTIME = Kind("TrainingRuntime", "trainingruntimes", *_TRAINER)
TRAIN_JOB = Kind("TrainJob", "trainjobs", *_TRAINER, has_status=True)

PYTORCH_JOB = Kind("PyTorchJob", "pytorchjobs", "kubeflow.org", has_status=True)
TF_JOB = Kind("TFJob", "tfjobs", "kubeflow.org", has_status=True)
XGBOOST_JOB = Kind("XGBoostJob", "xgboostjobs", "kubeflow.org", has_status=True)
JAX_JOB = Kind("JAXJob", "jaxjobs", "kubeflow.org", has_status=True)
MPI_JOB = Kind("MPIJob", "mpijobs", "kubeflow.org", ("v1", "v2beta1"), has_status=True)
BATCH_JOB = Kind("Job", "jobs", "batch", has_status=True)

JOB_KINDS = (TRAIN_JOB, PYTORCH_JOB, TF_JOB, XGBOOST_JOB, JAX_JOB, MPI_JOB, BATCH_JOB)

# In the order of applying: a kind comes after those that it refers to.
KINDS = (
    *(NAMESPACE, NODE, SECRET, CONFIG_MAP, SERVICE, VOLUME_CLAIM, PRIORITY_CLASS, WORKLOAD_PRIORITY_CLASS),
    *(TOPOLOGY, RESOURCE_FLAVOR, COHORT, RESOURCE_POOL, CLUSTER_QUEUE, LOCAL_QUEUE),
    *(CLUSTER_TRAINING_RUNTIME, TRAINING_RUNTIME, *JOB_KINDS, WORKLOAD, POD, EVENT),
)
BY_NAME = {kind.name: kind for kind in KINDS}
