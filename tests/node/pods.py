"""Small jobs for a real server, sent as kubectl would send them."""

import subprocess
from contextlib import contextmanager

import pytest

from tests.shed import BIN, eventually, opened
from trainshed.api import documents

STEP = "trainer.kubeflow.org/trainjob-ancestor-step"
TRAINER = "trainer.kubeflow.org/v1alpha1"
UNPRIVILEGED = ("unshare", "--map-user=65534", "--map-group=65534")
"""An ordinary user with no capabilities, who can still read the Python that runs the tests."""


def container(script, name="main", **fields):
    return {"name": name, "command": ["sh", "-ec", script], **fields}


def document(kind, name, version="v1", **fields):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}


def job(name, *containers, **spec):
    template = {"spec": {"restartPolicy": "Never", "containers": list(containers), **spec}}
    return document("Job", name, "batch/v1", spec={"backoffLimit": 0, "template": template})


def train_job(name, runtime, spec=None, **trainer):
    return document(
        "TrainJob", name, TRAINER, spec={"runtimeRef": {"name": runtime}, "trainer": trainer, **(spec or {})}
    )


def mpi_job(name, launcher, worker, workers=1, version="v2beta1", **worker_spec):
    roles = {
        "Launcher": {"replicas": 1, "restartPolicy": "Never", "template": {"spec": {"containers": [launcher]}}},
        "Worker": {"replicas": workers, "template": {"spec": {"containers": [worker], **worker_spec}}},
    }
    spec = {"mpiReplicaSpecs": roles, "runPolicy": {"backoffLimit": 0}}
    return document("MPIJob", name, f"kubeflow.org/{version}", spec=spec)


def replicated(name, *containers, step=None, spec=None, **fields):
    template = {"spec": {"containers": list(containers), **(spec or {})}}
    metadata = {"labels": {STEP: step} if step else {}}
    return {"name": name, "template": {"metadata": metadata, "spec": {"template": template}}, **fields}


def runtime(name, *replicated_jobs, **jobset):
    spec = {"template": {"spec": {"replicatedJobs": list(replicated_jobs), **jobset}}}
    return document("ClusterTrainingRuntime", name, TRAINER, spec=spec)


def variables(**values):
    return [{"name": name, "value": str(value)} for name, value in values.items()]


def mount(name, path, **fields):
    return {"name": name, "mountPath": str(path), **fields}


class Api:
    """The REST API, by document. It saves starting a command for each step."""

    def __init__(self, shed):
        self.shed, self.http = shed, shed.api()

    def url(self, doc, name=""):
        kind, version = documents.kind_of(doc), doc["apiVersion"]
        namespace = f"/namespaces/{doc['metadata'].get('namespace', 'default')}" if kind.namespaced else ""
        return f"/{'apis' if '/' in version else 'api'}/{version}{namespace}/{kind.plural}/{name}".removesuffix("/")

    def attempt(self, doc):
        return self.http.post(self.url(doc), json=doc)

    def create(self, *docs):
        """The warnings about the last one."""
        for doc in docs:
            reply = self.attempt(doc)
            assert reply.status_code == 201, reply.text
        return reply.headers.get_list("warning")

    def refusal(self, doc):
        reply = self.attempt(doc)
        assert reply.status_code == 422, reply.text
        return {cause["field"]: cause["message"] for cause in reply.json()["details"]["causes"]}

    def get(self, doc):
        """None if it is gone."""
        reply = self.http.get(self.url(doc, doc["metadata"]["name"]))
        return None if reply.status_code == 404 else reply.raise_for_status().json()

    def patch(self, doc, patch):
        headers = {"Content-Type": "application/merge-patch+json"}
        self.http.patch(self.url(doc, doc["metadata"]["name"]), json=patch, headers=headers).raise_for_status()

    def delete(self, doc):
        self.http.delete(self.url(doc, doc["metadata"]["name"])).raise_for_status()

    def pods(self, name):
        selector = {"labelSelector": f"trainshed.dev/job-name={name}"}
        return self.http.get("/api/v1/namespaces/default/pods", params=selector).json()["items"]

    def lines(self, name):
        """The output of every container of the job."""
        return [
            line
            for pod in self.pods(name)
            for c in (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"])
            for line in self.http.get(
                f"/api/v1/namespaces/default/pods/{pod['metadata']['name']}/log", params={"container": c["name"]}
            ).text.splitlines()
        ]

    def ended(self, name, state="Succeeded"):
        """The job's output, once it has ended in that state."""
        eventually(lambda: self.shed.job(name)["state"] in ("Succeeded", "Failed"), f"{name} to end", timeout=150)
        assert self.shed.job(name)["state"] == state, "\n".join([str(self.shed.job(name)), *self.lines(name)])
        return self.lines(name)

    def run(self, *docs, state="Succeeded"):
        """The last document is the job."""
        self.create(*docs)
        return self.ended(docs[-1]["metadata"]["name"], state)

    def failure(self, *docs):
        """What the user is told about a job that fails."""
        lines = self.run(*docs, state="Failed")
        return "\n".join([str(self.shed.job(docs[-1]["metadata"]["name"])), *lines])


@contextmanager
def served(root, *prefix):
    """A server that is started through another program."""
    with opened(root) as shed, (root / "serve.log").open("a") as log:
        command = [*prefix, BIN / "trainshed", "serve", "--gpus", "8", "--cpus", "16"]
        shed.server = subprocess.Popen(command, env=shed.env, stdout=subprocess.PIPE, stderr=log, text=True)
        assert "ready" in shed.server.stdout.readline(), shed.logged()
        yield Api(shed)


@pytest.fixture(scope="module")
def api(shared_shed):
    return Api(shared_shed)


@pytest.fixture(scope="module", params=[(), UNPRIVILEGED], ids=["own user", "unprivileged"])
def anyones_api(request, tmp_path_factory):
    with served(tmp_path_factory.mktemp("shed"), *request.param) as api:
        yield api
