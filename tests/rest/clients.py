"""Real clients of a server, each tied to one kubeconfig and one namespace, and documents to send with them."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

KUBECTL = Path(__file__).parents[2] / ".tools/bin/kubectl"
MERGE, APPLY = "application/merge-patch+json", "application/apply-patch+yaml"


class Kubectl:
    def __init__(self, kubeconfig, namespace):
        cache = kubeconfig.parent / "kubectl-cache"
        self.command = [KUBECTL, "--kubeconfig", kubeconfig, "--cache-dir", cache, "--namespace", namespace]
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(kubeconfig.parent)}

    def attempt(self, *arguments, document=None, **environment):
        """A document goes in as `-f -`."""
        return subprocess.run(
            [*self.command, *arguments, *(("-f", "-") if document else ())],
            input=json.dumps(document) if document else "",
            env=self.environment | environment,
            capture_output=True,
            text=True,
            timeout=60,
        )

    def __call__(self, *arguments, **options):
        result = self.attempt(*arguments, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def refused(self, *arguments, **options):
        result = self.attempt(*arguments, **options)
        assert result.returncode != 0, result.stdout
        return result.stderr

    def get(self, *what):
        return json.loads(self("get", *what, "-o", "json", "--show-managed-fields"))

    @contextmanager
    def streaming(self, *arguments):
        command = [*self.command, *arguments]
        with subprocess.Popen(command, env=self.environment, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield process.stdout
            finally:
                process.kill()


def patch(api, path, body, content_type=MERGE, **options):
    return api.patch(path, content=json.dumps(body), headers={"Content-Type": content_type}, params=options)


@contextmanager
def watching(api, path, headers=None, **options):
    with api.stream("GET", path, params={"watch": "true", **options}, headers=headers) as response:
        assert response.status_code == 200
        yield map(json.loads, response.iter_lines())


def config_map(name, labels=None, **data):
    metadata = {"name": name} | ({"labels": labels} if labels else {})
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def kueue(kind, name, version="v1beta2", **spec):
    return {"apiVersion": f"kueue.x-k8s.io/{version}", "kind": kind, "metadata": {"name": name}, "spec": spec}


def workload(name, queue="absent"):
    template = {"spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": "1"}}}]}}
    return kueue("Workload", name, queueName=queue, podSets=[{"name": "main", "count": 1, "template": template}])


def condition(kind, status="True"):
    return {
        "type": kind,
        "status": status,
        "reason": "Test",
        "message": "",
        "lastTransitionTime": "2030-01-01T00:00:00Z",
    }
