"""Small valid documents, and ways to break them."""

import copy
import re

import pytest

from trainshed.api import documents
from trainshed.api.errors import Invalid

KUEUE, TRAINER = "kueue.x-k8s.io/v1beta2", "trainer.kubeflow.org/v1alpha1"
GPU = "nvidia.com/gpu"
NOW = "2026-01-31T09:30:00Z"


def document(api_version, kind, **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": "x"}, **fields}


def template():
    return {"spec": {"containers": [{"name": "node", "image": "i", "resources": {"requests": {GPU: 1}}}]}}


def group(resource=GPU, flavor="a100"):
    return {
        "coveredResources": [resource],
        "flavors": [{"name": flavor, "resources": [{"name": resource, "nominalQuota": 4}]}],
    }


FLAVOR = document(KUEUE, "ResourceFlavor")
TOPOLOGY = document(KUEUE, "Topology", spec={"levels": [{"nodeLabel": "rack"}]})
COHORT = document(KUEUE, "Cohort", spec={"resourceGroups": [group()]})
QUEUE = document(KUEUE, "ClusterQueue", spec={"namespaceSelector": {}, "cohortName": "c", "resourceGroups": [group()]})
LOCAL_QUEUE = document(KUEUE, "LocalQueue", spec={"clusterQueue": "q"})
WORKLOAD = document(KUEUE, "Workload", spec={"queueName": "q", "podSets": [{"count": 4, "template": template()}]})
TRAIN_JOB = document(TRAINER, "TrainJob", spec={"runtimeRef": {"name": "torch"}, "trainer": {"numNodes": 2}})
RUNTIME = document(
    TRAINER,
    "ClusterTrainingRuntime",
    spec={"template": {"spec": {"replicatedJobs": [{"name": "node", "template": {"spec": {"template": template()}}}]}}},
)
PYTORCH_JOB = document(
    "kubeflow.org/v1", "PyTorchJob", spec={"pytorchReplicaSpecs": {"Worker": {"template": template()}}}
)
MPI_JOB = document("kubeflow.org/v1", "MPIJob", spec={"mpiReplicaSpecs": {"Launcher": {"template": template()}}})
JOB = document("batch/v1", "Job", spec={"template": template()})
POD = document("v1", "Pod", **template())
SECRET = document("v1", "Secret", stringData={"token": "abc"})
CONFIG_MAP = document("v1", "ConfigMap", data={"a": "b"})
NAMESPACE = document("v1", "Namespace")


def edited(doc, changes):
    """A copy with values set at paths that are written as in an error: `spec.podSets[0].count`, `labels[a.b/c]`."""
    doc = copy.deepcopy(doc)
    for path, value in changes.items():
        steps = [int(key) if key.isdigit() else key or name for key, name in re.findall(r"\[(.*?)]|([^.[]+)", path)]
        part = doc
        for step in steps[:-1]:
            part = part[step] if isinstance(part, list) else part.setdefault(step, {})
        if isinstance(part, list) and steps[-1] == len(part):
            part.append(None)
        part[steps[-1]] = copy.deepcopy(value)
    return doc


def prepared(doc, old=None):
    return documents.prepare(documents.kind_of(doc), doc, old)[0]


def refusal(doc, old=None):
    """Each field at fault, with its message."""
    with pytest.raises(Invalid) as caught:
        prepared(doc, old)
    return dict(caught.value.causes)


def condition(kind, status="True"):
    return {"type": kind, "status": status, "reason": kind, "message": "", "lastTransitionTime": NOW}


def admitted(workload=WORKLOAD):
    assignment = {"name": "main", "count": 4, "flavors": {GPU: "a100"}, "resourceUsage": {GPU: "4"}}
    status = {
        "conditions": [condition("QuotaReserved"), condition("Admitted")],
        "admission": {"clusterQueue": "q", "podSetAssignments": [assignment]},
    }
    return prepared(workload) | {"status": status}
