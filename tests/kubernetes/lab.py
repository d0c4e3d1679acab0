"""The operator on a test cluster, and jobs sent to it with kubectl."""

import json
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from pathlib import Path

import trainshed
from tests.shed import BIN, ROOT
from trainshed.api import keys, kinds
from trainshed.api.record import record_of
from trainshed.controllers import teams

IMAGE = "localhost/busybox:test"
CLAIM = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
HOME = ("-n", keys.SYSTEM_NAMESPACE)
SOURCE = str(Path(trainshed.__file__).parent.parent)
PATIENCE = 240
"""Seconds. Only a test that fails waits this long."""


def eventually(check, what="the condition", timeout=PATIENCE):
    """The first true answer of `check`, which is costly enough to be asked only a few times a second."""
    deadline = time.monotonic() + timeout
    while not (answer := check()):
        assert time.monotonic() < deadline, f"timed out waiting for {what() if callable(what) else what}"
        time.sleep(0.25)
    return answer


def trainshed_command(*words):
    return [BIN / "trainshed", *map(str, words)]


def manifests(*options):
    return json.loads(_printed("manifests", *options, "-o", "json"))["items"]


@cache
def _printed(*words):
    return subprocess.run(trainshed_command(*words), capture_output=True, check=True).stdout


def with_host_python(spec):
    """Make a pod's containers run this Python, with Trainshed and PyTorch, since no image can be pulled."""
    folders = {"/usr", sys.base_prefix, sys.prefix, SOURCE, str(ROOT / "examples")}
    mounts = [{"name": f"host-{i}", "mountPath": path, "readOnly": True} for i, path in enumerate(sorted(folders))]
    spec["volumes"] = [
        *spec.get("volumes", ()),
        *({"name": m["name"], "hostPath": {"path": m["mountPath"]}} for m in mounts),
    ]
    for container in spec["containers"]:
        variables = {
            "PATH": f"{BIN}:/usr/bin:/bin",
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
            "PYTHONPATH": SOURCE,
        }
        container["image"] = IMAGE
        container["volumeMounts"] = [*container.get("volumeMounts", ()), *mounts]
        container["env"] = [*container.get("env", ()), *({"name": k, "value": v} for k, v in variables.items())]
    return spec


def refusals(log, outages):
    """An API server that is starting forbids everything until it has read the roles, which is no fault of ours."""
    times = (datetime.fromisoformat(json.loads(line)["time"]) for line in log.splitlines() if "forbidden" in line)
    return [at for at in times if not any(began <= at.timestamp() <= ended for began, ended in outages)]


@contextmanager
def operator_pods(cluster, *arguments, replicas=1, configuration=None, proxy=None):
    """All that `trainshed manifests` prints, but for where the Deployment finds its program, options and server."""
    documents = manifests()
    (deployment,) = (document for document in documents if document["kind"] == "Deployment")
    deployment["spec"]["replicas"] = replicas
    spec = with_host_python(deployment["spec"]["template"]["spec"])
    spec["containers"][0]["args"] += map(str, arguments)
    if proxy:
        address = {"KUBERNETES_SERVICE_HOST": proxy.host, "KUBERNETES_SERVICE_PORT": str(proxy.port)}
        spec["containers"][0]["env"] += [{"name": name, "value": value} for name, value in address.items()]
    if configuration:
        metadata = {"name": "configuration", "namespace": keys.SYSTEM_NAMESPACE}
        documents.append(
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"file": configuration}}
        )
        spec["volumes"].append({"name": "configuration", "configMap": {"name": "configuration"}})
        spec["containers"][0]["volumeMounts"].append({"name": "configuration", "mountPath": "/configuration"})
        spec["containers"][0]["args"] += ["--config", "/configuration/file"]

    def logs(*options, check=False):
        return cluster.kubectl("logs", *HOME, "-l", "app.kubernetes.io/name", "--tail=-1", *options, check=check).stdout

    try:
        cluster.apply(*documents)
        eventually(lambda: "ready: leading" in logs(), logs)
        cluster.kubectl("rollout", "status", *HOME, "deployment/trainshed")
        yield
        # Only a replica that was killed has a previous log.
        said = logs("--previous", "--ignore-errors") + logs(check=True)
        assert "Traceback" not in said and not refusals(said, cluster.outages), said
    finally:
        cluster.kubectl("delete", *HOME, "deployment/trainshed", "--cascade=foreground", "--ignore-not-found")


def install_for_outside(cluster, *options):
    """All but the Deployment. Returns a kubeconfig with the operator's own rights."""
    cluster.apply(*(each for each in manifests(*options) if each["kind"] != "Deployment"))
    return cluster.kubeconfig_for(keys.SYSTEM_NAMESPACE, "trainshed")


@contextmanager
def operator_process(kubeconfig, log, *arguments):
    """The operator, run from outside the cluster. Its first line of output is in `said`."""
    with log.open("w") as errors:
        command = trainshed_command("operator", "--kubeconfig", kubeconfig, *arguments)
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True)
    try:
        process.said = process.stdout.readline()
        assert "ready" in process.said, log.read_text()
        yield process
    finally:
        process.terminate()
        process.communicate(timeout=30)
    assert "Traceback" not in log.read_text(), log.read_text()


def outcomes(record):
    return [attempt.ending.outcome for attempt in record.attempts if attempt.ending]


def shell_pod(script, gpus, **fields):
    # A container's first process ignores SIGTERM unless it has a handler, and a shell runs that only while waiting.
    command = ["sh", "-c", f"trap 'exit 143' TERM; {script} & wait $!"]
    container = {"name": "node", "image": IMAGE, "command": command, "resources": {"limits": {keys.GPU: gpus}}}
    return {"containers": [container], "restartPolicy": "Never", "terminationGracePeriodSeconds": 5, **fields}


def document(api_version, kind, name, labels=None, **spec):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "labels": labels or {}}, "spec": spec}


def runtime(name, pod):
    step = {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}}
    jobs = [{"name": "node", "template": {"metadata": step, "spec": {"template": {"spec": pod}}}}]
    spec = {"mlPolicy": {"numNodes": 1}, "template": {"spec": {"replicatedJobs": jobs}}}
    return document("trainer.kubeflow.org/v1alpha1", "TrainingRuntime", name, **spec)


def train_job(name, nodes=1, queue="default", priority="normal", runtime_ref=None, **trainer):
    """With the runtime of its own name, and no retries."""
    labels = {keys.QUEUE_NAME: queue, keys.PRIORITY_CLASS: priority}
    reference = runtime_ref or {"name": name, "kind": "TrainingRuntime"}
    spec = {"runtimeRef": reference, "trainer": {"numNodes": nodes, **trainer}}
    job = document("trainer.kubeflow.org/v1alpha1", "TrainJob", name, labels, **spec)
    job["metadata"]["annotations"] = {keys.RETRIES: "0"}
    return job


class Lab:
    """A namespace of the test's own."""

    def __init__(self, cluster):
        self.cluster, self.namespace, self._shared = cluster, f"lab-{secrets.token_hex(3)}", []
        cluster.kubectl("create", "namespace", self.namespace)
        eventually(lambda: self.get("serviceaccounts")["items"])

    def close(self):
        self.kubectl("delete", "trainjobs,jobs,mpijobs", "--all")
        eventually(lambda: not self.get("workloads")["items"], "the jobs to go")
        self.cluster.kubectl("delete", "namespace", self.namespace, "--wait=false")
        for shared in reversed(self._shared):
            self.cluster.kubectl("delete", shared, "--ignore-not-found")

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("-n", self.namespace, *arguments, **options)

    def get(self, *arguments):
        return self.cluster.get("-n", self.namespace, *arguments)

    def apply(self, *documents):
        self.kubectl("apply", "-f", "-", input="\n".join(map(json.dumps, documents)))
        self._shared += [
            f"{d['kind']}/{d['metadata']['name']}"
            for d in documents
            if d["kind"].startswith(("Cluster", "Resource", "Cohort"))
        ]

    def queue(self, name, gpus):
        self.apply(teams.cluster_queue(name, gpus), teams.local_queue(name, self.namespace))

    def submit(self, name, script="sleep 600", *, nodes=1, gpus=4, pod=None, **options):
        self.apply(runtime(name, shell_pod(script, gpus, **pod or {})), train_job(name, nodes, **options))

    def volume(self, claim, folder):
        """A folder that both nodes share, kept for the claim of that name."""
        spec = {"hostPath": {"path": str(folder)}, "claimRef": {"namespace": self.namespace, "name": claim}}
        spec |= {"accessModes": ["ReadWriteMany"], "capacity": {"storage": "1Gi"}}
        self.apply(document("v1", "PersistentVolume", f"{self.namespace}-{claim}", **spec))

    def record(self, name):
        found = self.cluster.listed(kinds.WORKLOAD, f"{keys.JOB_NAME}={name}", self.namespace)
        return record_of(max(found, key=lambda w: w["metadata"]["creationTimestamp"]) if found else {})

    def until(self, name, state, attempts=None):
        """The job's record, once it is in that state, after so many attempts."""

        def reached():
            record = self.record(name)
            assert record.state == state or not record.state.is_final, record
            return record.state == state and attempts in (None, len(record.attempts)) and record

        return eventually(reached, lambda: f"{name} to be {state}: {self.record(name)}")

    def pods(self, name, attempt=None):
        selector = f"{keys.JOB_NAME}={name}" + ("" if attempt is None else f",{keys.ATTEMPT}={attempt}")
        return self.cluster.listed(kinds.POD, selector, self.namespace)

    def nodes(self, name, attempt=None):
        return sorted(pod["spec"].get("nodeName", "") for pod in self.pods(name, attempt))

    def logs(self, name):
        return self.kubectl("logs", "-l", f"{keys.JOB_NAME}={name}", "--tail=-1", check=False).stdout

    def said(self, subject, words, kind=None):
        """Wait for a condition of `kind/name` that holds these words, and return it."""

        def conditions():
            return self.get(subject).get("status", {}).get("conditions", ())

        def found():
            return next((c for c in conditions() if words in c["message"] and kind in (None, c["type"])), None)

        return eventually(found, lambda: f"{words!r} in {conditions()}")

    def event(self, name, words):
        def found():
            events = self.cluster.get(
                "events", "-A", "--field-selector", f"involvedObject.name={name},source=trainshed"
            )
            return next((event for event in events["items"] if words in event["message"]), None)

        return eventually(found, f"an event that says {words!r}")
