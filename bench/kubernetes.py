"""A scenario against our operator or against Kueue, each with its own CRDs on a fresh kube-apiserver."""

import subprocess
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil
from prometheus_client.parser import text_string_to_metric_families

from bench import latency, scenarios
from tests.kubernetes.lab import eventually, manifests, operator_process
from tests.kubernetes.testcluster import started


class Measured(NamedTuple):
    result: scenarios.Result
    cpu_seconds: float
    peak_memory: int
    writes: Counter
    """Every client's, the scenario's included, by resource. The API server counts them."""


def operator(cluster):
    cluster.apply(*manifests("--crds"))
    return operator_process(cluster.kubeconfig, cluster.folder / "operator.log")


@contextmanager
def kueue(binary, tree, cluster):
    cluster.kubectl("create", "-f", tree / "config/components/crd/bases")
    cluster.await_definitions()
    log = cluster.folder / "kueue.log"
    with log.open("w") as errors, subprocess.Popen([binary, "--kubeconfig", cluster.kubeconfig], stderr=errors) as peer:
        try:
            eventually(lambda: peer.poll() is not None or _is_watched(cluster, "workloads"), "Kueue to start")
            assert peer.poll() is None, log.read_text()
            yield peer
        finally:
            peer.terminate()


def measure(scheduler, run):
    """`scheduler` starts one on a cluster, and `run` drives a scenario through a kubeconfig."""
    with (
        tempfile.TemporaryDirectory() as folder,
        started(Path(folder)) as cluster,
        scheduler(cluster) as running,
    ):
        process, before = psutil.Process(running.pid), _writes(cluster)
        result = run(cluster.kubeconfig)
        return Measured(result, latency.cpu_seconds(process), latency.peak_memory(process), _writes(cluster) - before)


def _samples(cluster, name):
    lines = cluster.kubectl("get", "--raw", "/metrics").stdout.splitlines(keepends=True)
    families = text_string_to_metric_families("".join(line for line in lines if line.startswith(name + "{")))
    return [sample for family in families for sample in family.samples]


def _is_watched(cluster, resource):
    return any(
        s.labels["resource"] == resource and s.value for s in _samples(cluster, "apiserver_longrunning_requests")
    )


def _writes(cluster):
    writes = Counter()
    for sample in _samples(cluster, "apiserver_request_total"):
        if sample.labels["verb"] in ("POST", "PUT", "PATCH", "APPLY"):
            writes[sample.labels["resource"]] += int(sample.value)
    return writes
