"""Manifests as users write them, taken through the same door as the server's."""

import itertools
import os
from collections import defaultdict
from pathlib import Path

import pytest
import yaml

from trainshed import jobs
from trainshed.api import documents, keys
from trainshed.api.errors import Invalid
from trainshed.api.objects import name_of, with_metadata, with_status

CORPUS = Path(__file__).parents[3] / "shared" / "corpus"
STEP = "trainer.kubeflow.org/trainjob-ancestor-step"
TRAINER = "trainer.kubeflow.org/v1alpha1"
LEGACY = {
    "PyTorchJob": ("pytorchReplicaSpecs", "pytorch"),
    "TFJob": ("tfReplicaSpecs", "tensorflow"),
    "XGBoostJob": ("xgbReplicaSpecs", "xgboost"),
    "JAXJob": ("jaxReplicaSpecs", "jax"),
    "MPIJob": ("mpiReplicaSpecs", "mpi"),
}


def corpus(path):
    if not CORPUS.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{CORPUS} is missing")
    return [document for document in yaml.safe_load_all((CORPUS / path).read_bytes()) if document]


def prepared(document):
    return documents.prepare(documents.kind_of(document), document)[0]


def builtin(name):
    return next(runtime for runtime in jobs.builtin_runtimes() if name_of(runtime) == name)


def pod(container, spec=None, annotations=None, **fields):
    containers = [{"name": container, "image": "image", "command": ["work"], **fields}]
    return {"metadata": {"annotations": annotations or {}}, "spec": {"containers": containers, **(spec or {})}}


def replicated(name, step=None, template=None, job=None, **fields):
    template = template or pod(step if step and step != "trainer" else "node")
    labels = {STEP: step} if step else {}
    return {
        "name": name,
        "template": {"metadata": {"labels": labels}, "spec": {"template": template, **(job or {})}},
    } | fields


def runtime(*replicated_jobs, policy=None, **jobset):
    replicated_jobs = list(replicated_jobs) or [replicated("node", "trainer")]
    spec = {"mlPolicy": policy or {"numNodes": 1}, "template": {"spec": {"replicatedJobs": replicated_jobs, **jobset}}}
    return {"apiVersion": TRAINER, "kind": "ClusterTrainingRuntime", "metadata": {"name": "custom"}, "spec": spec}


def _job(api_version, kind, spec, name="j", labels=None, annotations=None):
    metadata = {"name": name, "labels": labels or {}, "annotations": annotations or {}}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def train_job(spec=None, name="j", labels=None, annotations=None, **trainer):
    spec = {"runtimeRef": {"name": "custom"}, **({"trainer": trainer} if trainer else {}), **(spec or {})}
    return _job(TRAINER, "TrainJob", spec, name, labels, annotations)


def legacy_job(kind, spec=None, annotations=None, version="v1", **roles):
    """Each role is a count, or a whole replica spec."""
    field, container = LEGACY[kind]
    specs = {
        title: {"template": pod(container)} | ({"replicas": role} if isinstance(role, int) else role)
        for title, role in roles.items()
    }
    return _job(f"kubeflow.org/{version}", kind, {field: specs, **(spec or {})}, annotations=annotations)


def batch_job(annotations=None, **spec):
    template = pod("main", {"restartPolicy": "Never"})
    return _job("batch/v1", "Job", {"template": template, **spec}, annotations=annotations)


def gang_of(job, on="torch-distributed", uid="1234"):
    job = with_metadata(prepared(job), uid=uid, creationTimestamp="2030-01-01T00:00:00Z")
    return jobs.describe(job, jobs.runtime_key(job) and prepared(builtin(on) if isinstance(on, str) else on))


def refusal(job, on="torch-distributed"):
    with pytest.raises(Invalid) as raised:
        gang_of(job, on)
    return dict(raised.value.causes)


def on_kubernetes(attempt=0, **counts):
    return jobs.Launch(attempt, counts, None, lambda: jobs.KeyPair(b"private", b"public"))


def on_one_machine(first_port=40000, **counts):
    given = defaultdict(itertools.count(first_port).__next__)
    return jobs.Launch(0, counts, lambda hostname, usual: given[hostname, usual])


def render(job, on="torch-distributed", launch=None):
    """The pods by host name, in the order of ranks."""
    return {p["spec"]["hostname"]: p for p in jobs.pods(gang_of(job, on), launch or on_kubernetes())}


def main(rendered):
    return rendered["spec"]["containers"][0]


def env(rendered, *prefixes):
    variables = {variable["name"]: variable.get("value") for variable in main(rendered).get("env", ())}
    return {name: value for name, value in variables.items() if name.startswith(prefixes or "")}


def variables(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


class Attempt:
    """Plays the kubelets' part in one attempt. Pods go by host name, and each exit is later than the one before."""

    def __init__(self, gang, **counts):
        self.gang, self.existing = gang, {}
        self.planned = jobs.pods(gang, on_kubernetes(**counts))
        self._names = {p["spec"]["hostname"]: name_of(p) for p in self.planned}
        self._microseconds = itertools.count(1)

    @property
    def assessment(self):
        return jobs.assess(self.gang, self.planned, self.existing)

    @property
    def pods(self):
        return list(self.existing.values())

    def start_due(self, ready=True):
        due = self.assessment.due
        conditions = [{"type": "Ready", "status": str(ready)}]
        self.existing |= {name_of(p): with_status(p, phase="Running", conditions=conditions) for p in due}
        return [p["spec"]["hostname"] for p in due]

    def edit(self, hostname, change):
        self.existing[self._names[hostname]] = change(self.existing[self._names[hostname]])

    def exit(self, hostname, code=0, **status):
        end = {"exitCode": code, "finishedAt": f"2030-01-01T00:00:10.{next(self._microseconds):06}Z"}

        def ended(p):
            statuses = [{"name": main(p)["name"], "state": {"terminated": end}}]
            return with_status(
                p, **{"phase": "Failed" if code else "Succeeded", "containerStatuses": statuses} | status
            )

        self.edit(hostname, ended)
        return self.outcome

    @property
    def outcome(self):
        """None, "succeeded", or the rank, exit code, retry and reason of the failure."""
        verdict = self.assessment.verdict
        if isinstance(verdict, jobs.Failed):
            return int(verdict.pod["metadata"]["labels"][keys.RANK]), verdict.exit_code, verdict.retry, verdict.reason
        return "succeeded" if isinstance(verdict, jobs.Succeeded) else None


def running(job, on="torch-distributed", **counts):
    attempt = Attempt(gang_of(job, on), **counts)
    attempt.start_due()
    return attempt
