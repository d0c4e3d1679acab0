"""A folder with manifests and a trace, and `trainshed simulate` run on it."""

import csv
import json

import yaml
from click.testing import CliRunner

from trainshed.cli import trainshed

KUEUE = "kueue.x-k8s.io/v1beta2"
GPU = "nvidia.com/gpu"


def manifests(nodes, **quotas):
    def document(kind, name, **fields):
        return {"apiVersion": "v1" if kind == "Node" else KUEUE, "kind": kind, "metadata": {"name": name}, **fields}

    yield document("ResourceFlavor", "gpu")
    for name, gpus in quotas.items():
        flavors = [{"name": "gpu", "resources": [{"name": GPU, "nominalQuota": gpus}]}]
        spec = {"cohortName": "lab", "namespaceSelector": {}, "preemption": {"reclaimWithinCohort": "Any"}}
        groups = [{"coveredResources": [GPU], "flavors": flavors}]
        yield document("ClusterQueue", name, spec=spec | {"resourceGroups": groups})
        yield document("LocalQueue", name, spec={"clusterQueue": name})
    for index, gpus in enumerate(nodes):
        yield document("Node", f"n{index}", status={"allocatable": {GPU: str(gpus)}})


class Desk:
    def __init__(self, folder, documents):
        self.folder = folder
        (folder / "site.yaml").write_text(yaml.safe_dump_all(documents))

    def run(self, trace, *options, code=0):
        path = self.folder / "trace"
        path.write_bytes(trace if isinstance(trace, bytes) else trace.encode())
        words = ["simulate", path, "-f", self.folder / "site.yaml", "--attempts", self.folder / "out.csv", *options]
        result = CliRunner().invoke(trainshed, list(map(str, words)), catch_exceptions=False)
        assert code in (None, result.exit_code), result.output
        return result

    def figures(self, trace, *options):
        return json.loads(self.run(trace, *options, "-o", "json").stdout)

    @property
    def attempts(self):
        with (self.folder / "out.csv").open() as file:
            return [",".join(row) for row in csv.reader(file)][1:]
