"""A real, throw-away Kubernetes cluster, and kubectl pointed at it."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "testcluster"


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.kubeconfig = folder / "kubeconfig"

    def kubectl(self, *arguments, input=None, check=True):
        command = [self.folder / "kubectl", "--kubeconfig", self.kubeconfig, *map(str, arguments)]
        done = subprocess.run(command, input=input, capture_output=True, text=True, timeout=120)
        assert not check or done.returncode == 0, done.stderr
        return done

    def apply(self, *documents):
        self.kubectl("apply", "-f", "-", input="\n".join(map(json.dumps, documents)))

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json").stdout)


@contextmanager
def started(folder, *options):
    try:
        subprocess.run([sys.executable, SCRIPT, "up", folder, *options], check=True)
        yield Cluster(folder)
    finally:
        subprocess.run([sys.executable, SCRIPT, "down", folder], check=True)
