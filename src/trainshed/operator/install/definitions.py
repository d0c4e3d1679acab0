"""The CustomResourceDefinitions, generated from the models.

Each serves the stored version alone. With no conversion webhook, the API server would store an older version's
document as it is, and prune `cohort` where it should rename it.
"""

from trainshed.api import keys, kinds, schema
from trainshed.api.kinds import Kind
from trainshed.api.objects import Json
from trainshed.operator.install.documents import document

CUSTOM_KINDS = tuple(kind for kind in kinds.KINDS if kind.group.endswith(("x-k8s.io", "kubeflow.org", "trainshed.dev")))


def definitions() -> list[Json]:
    return [_definition(kind) for kind in CUSTOM_KINDS]


def _definition(kind: Kind) -> Json:
    version = {
        "name": kind.versions[0],
        "served": True,
        "storage": True,
        "additionalPrinterColumns": [*_COLUMNS.get(kind, ()), _column("Age", ".metadata.creationTimestamp", "date")],
        "schema": {"openAPIV3Schema": schema.openapi(kind, kind.versions[0])},
    }
    names: Json = {"kind": kind.name, "plural": kind.plural, "singular": kind.name.lower()}
    spec = {
        "group": kind.group,
        "scope": "Namespaced" if kind.namespaced else "Cluster",
        "names": names | ({"shortNames": list(kind.short_names)} if kind.short_names else {}),
        "versions": [version | ({"subresources": {"status": {}}} if kind.has_status else {})],
    }
    return document("apiextensions.k8s.io/v1", "CustomResourceDefinition", f"{kind.plural}.{kind.group}", spec=spec)


def _column(name: str, path: str, of_type: str = "string", *, wide: bool = False) -> Json:
    return {"name": name, "jsonPath": path, "type": of_type} | ({"priority": 1} if wide else {})


def _entry(field: str, key: str) -> str:
    return f".metadata.{field}." + key.replace(".", r"\.")


def _truth(condition: str) -> Json:
    return _column(condition, f'.status.conditions[?(@.type=="{condition}")].status')


_JOB = (
    _column("State", ".status.conditions[-1:].reason"),
    _column("Queue", _entry("labels", keys.QUEUE_NAME)),
    _column("Owner", _entry("annotations", keys.OWNER), wide=True),
)
_RUNTIME = (_column("Framework", _entry("labels", keys.FRAMEWORK)),)
_COUNTS = (
    _column("Pending Workloads", ".status.pendingWorkloads", "integer"),
    _column("Admitted Workloads", ".status.admittedWorkloads", "integer"),
)
_COLUMNS: dict[Kind, tuple[Json, ...]] = {
    **dict.fromkeys(kinds.JOB_KINDS, _JOB),
    kinds.TRAINING_RUNTIME: _RUNTIME,
    kinds.CLUSTER_TRAINING_RUNTIME: _RUNTIME,
    kinds.CLUSTER_QUEUE: (_column("Cohort", ".spec.cohortName"), *_COUNTS),
    kinds.LOCAL_QUEUE: (_column("ClusterQueue", ".spec.clusterQueue"), *_COUNTS),
    kinds.RESOURCE_POOL: (
        _column("Policy", ".spec.scheduler.type"),
        _column("Nodes", ".status.nodes", "integer"),
        _column("GPUs", ".status.gpus", "integer"),
    ),
    kinds.COHORT: (_column("Parent", ".spec.parentName"),),
    kinds.WORKLOAD_PRIORITY_CLASS: (_column("Value", ".value", "integer"),),
    kinds.WORKLOAD: (
        _column("Queue", ".spec.queueName"),
        _column("Reserved in", ".status.admission.clusterQueue"),
        _truth("Admitted"),
        _truth("Finished"),
    ),
}
