"""A real, throw-away Kubernetes cluster, and kubectl pointed at it."""

import ctypes
import json
import re
import runpy
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import httpx
import psutil

from tests.shed import eventually
from trainshed.cluster.kubernetes import credentials

SCRIPT = Path(__file__).parents[2] / "scripts" / "testcluster"
TOOL = runpy.run_path(str(SCRIPT))


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.kubeconfig = folder / "kubeconfig"
        self.outages = []
        self._access = credentials.load(str(self.kubeconfig))

    def kubectl(self, *arguments, input=None, check=True):
        done = subprocess.run(self._command(*arguments), input=input, capture_output=True, text=True, timeout=120)
        assert not check or done.returncode == 0, done.stderr
        return done

    def apply(self, *documents):
        self.kubectl("apply", "-f", "-", input="\n".join(map(json.dumps, documents)))

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json").stdout)

    def await_definitions(self):
        """`kubectl wait` fails outright on a CRD that has no conditions yet."""

        def is_served(crd):
            return any(c["type"] == "Established" and c["status"] == "True" for c in crd["status"]["conditions"] or ())

        eventually(lambda: all(map(is_served, self.get("crd")["items"])), "the CRDs")

    def listed(self, kind, selector, namespace=""):
        """For polling. A kubectl for each look would take the processor from the pods that it waits for."""
        access = self._access
        for version in kind.versions:
            url = access.server + replace(kind, versions=(version,)).path(namespace)
            reply = httpx.get(
                url,
                params={"labelSelector": selector},
                headers=access.headers(),
                verify=access.ssl,
                trust_env=False,
                timeout=120,
            )
            if reply.status_code != httpx.codes.NOT_FOUND:
                break
        return reply.raise_for_status().json()["items"]

    @contextmanager
    def forwarded(self, namespace, pod, port):
        """The host and port here that lead to a pod's port."""
        command = self._command("port-forward", "-n", namespace, pod, "--address=127.0.0.1", f":{port}")
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield re.search(r"127\.0\.0\.1:\d+", process.stdout.readline())[0]
            finally:
                process.terminate()

    def kubeconfig_for(self, namespace, account):
        config = json.loads(self.kubeconfig.read_text())
        config["users"][0]["user"] = {
            "token": self.kubectl("create", "token", "-n", namespace, account, "--duration=24h").stdout.strip()
        }
        config["contexts"][0]["context"]["namespace"] = namespace
        path = self.folder / f"{account}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def listener_for_pods(self):
        """A socket on the cluster's own network, beside the API server. Pods cannot reach the host's."""

        def listen():  # In a thread of its own, since it stays in that network.
            with Path(f"/proc/{self._pid('hub')}/ns/net").open() as network:
                assert ctypes.CDLL(None).setns(network.fileno(), TOOL["CLONE_NEWNET"]) == 0
            return socket.create_server((TOOL["HUB_IP"], 0))

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(listen).result()

    def restart_api_server(self):
        began = time.time()
        subprocess.run([sys.executable, SCRIPT, "restart", self.folder], check=True)
        self.outages.append((began, time.time() + 5))  # Its last refusals are logged a moment later.

    @contextmanager
    def frozen(self, node, program):
        """One of a node's daemons stops responding, and comes back afterwards."""
        # The first, since a daemon's child has its name until it runs a program of its own.
        daemon = next(process for process in self._processes(node) if _name(process) == program)
        daemon.suspend()
        try:
            yield
        finally:
            daemon.resume()

    def kill_pod(self, namespace, name):
        """SIGKILL for the pod's own processes. Its kubelet takes that for a crash."""
        for process in self._processes(self.get("-n", namespace, "pod", name)["spec"]["nodeName"]):
            with suppress(psutil.NoSuchProcess):
                if process.environ().get("HOSTNAME") == name:
                    process.kill()

    def _command(self, *arguments):
        return [self.folder / "kubectl", "--kubeconfig", self.kubeconfig, *map(str, arguments)]

    def _processes(self, node):
        return psutil.Process(self._pid(node)).children(recursive=True)

    def _pid(self, name):
        return json.loads((self.folder / "testcluster-data/state.json").read_text())["processes"][name]["pid"]


def _name(process):
    with suppress(psutil.NoSuchProcess):
        return process.name()


@contextmanager
def started(folder, *options):
    try:
        subprocess.run([sys.executable, SCRIPT, "up", folder, *options], stdout=subprocess.DEVNULL, check=True)
        yield Cluster(folder)
    finally:
        subprocess.run([sys.executable, SCRIPT, "down", folder], check=True)
