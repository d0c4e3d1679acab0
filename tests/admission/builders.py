"""Short ways to write the objects of a scenario."""

from trainshed.api import keys, kinds

GPU = keys.GPU
RECLAIM = {"reclaimWithinCohort": "Any", "withinClusterQueue": "LowerPriority"}


def document(kind, name, *, labels=None, annotations=None, **fields):
    metadata = {"name": name, "labels": labels or {}, "annotations": annotations or {}}
    if kind.namespaced:
        metadata["namespace"] = "default"
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata, **fields}


def flavor(name="gpu", **spec):
    return document(kinds.RESOURCE_FLAVOR, name, spec=spec)


def quota(gpus):
    """`gpus` is a number, or a number for each flavor."""
    amounts = gpus if isinstance(gpus, dict) else {"gpu": gpus}
    flavors = [{"name": name, "resources": [{"name": GPU, "nominalQuota": str(n)}]} for name, n in amounts.items()]
    return [{"coveredResources": [GPU], "flavors": flavors}]


def cluster_queue(name, gpus, annotations=None, **spec):
    spec = {"namespaceSelector": {}, "resourceGroups": quota(gpus), **spec}
    return document(kinds.CLUSTER_QUEUE, name, annotations=annotations, spec=spec)


def local_queue(name, cluster_queue=None, **spec):
    return document(kinds.LOCAL_QUEUE, name, spec={"clusterQueue": cluster_queue or name, **spec})


def queue(name, gpus, annotations=None, **spec):
    return [cluster_queue(name, gpus, annotations, **spec), local_queue(name)]


def team(name, gpus, annotations=None):
    """A queue that lends what is idle and takes it back."""
    return queue(name, gpus, annotations, cohortName="lab", preemption=RECLAIM)


def priority_class(name, value):
    return document(kinds.WORKLOAD_PRIORITY_CLASS, name, value=value)


def node(name, gpus, labels=None, annotations=None, **spec):
    devices = {keys.DEVICES: ",".join(f"{name}-{index}" for index in range(gpus)), **(annotations or {})}
    status = {"allocatable": {GPU: str(gpus), "cpu": "16", "memory": "64Gi"}}
    return document(kinds.NODE, name, labels=labels, annotations=devices, spec=spec, status=status)


def pod_spec(gpus, **fields):
    return {"containers": [{"name": "main", "resources": {"limits": {GPU: str(gpus)}}}], **fields}


def workload(name, queue, gpus, *, pods=1, pod_set=None, pod=None, **spec):
    """Another controller's: it gets quota alone."""
    pod_sets = [{"name": "node", "count": pods, "template": {"spec": pod_spec(gpus, **pod or {})}, **(pod_set or {})}]
    return document(kinds.WORKLOAD, name, spec={"queueName": queue, "podSets": pod_sets, **spec})


def job(name, queue, gpus, *, user="ada", **options):
    """The Workload of one of our jobs: it gets nodes too."""
    bare = workload(name, queue, gpus, **options)
    ours = {"labels": {keys.JOB_NAME: name, keys.JOB_UID: f"uid-{name}"}, "annotations": {keys.OWNER: user}}
    return bare | {"metadata": bare["metadata"] | ours}
