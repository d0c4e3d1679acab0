"""`trainshed import`, run in this process."""

import os

import pytest
import yaml
from click.testing import CliRunner

from tests.jobs.builders import CORPUS
from trainshed.cli import trainshed

DETERMINED = (
    *("packaged-0.13.13-master", "packaged-current-master", "own-old-aws", "own-old-gcp-priority"),
    *("own-new-0.14-round-robin", "own-new-aws-pools"),
    *("priority.devcluster", "multi-resource-pools.devcluster", "single-k8s.devcluster"),
)
YUNIKORN = (
    *("core-limit", "core-queues", "namespace-queues", "own-gpu-queues"),
    *("preemption-configmap", "resource-limits-configmap"),
)


def corpus_text(path):
    if not CORPUS.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{CORPUS} is missing")
    return (CORPUS / path).read_text()


class Output:
    def __init__(self, result):
        self.text, self.said = result.stdout, result.stderr
        self.objects = list(yaml.load_all(self.text, yaml.CSafeLoader))

    def all(self, kind):
        return {obj["metadata"]["name"]: obj for obj in self.objects if obj["kind"] == kind}

    def spec(self, kind, name):
        return self.all(kind)[name]["spec"]


def run(peer, config, *options, code=0):
    text = config if isinstance(config, str) else yaml.safe_dump(config)
    result = CliRunner().invoke(trainshed, ["import", peer, "-", *map(str, options)], text, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return Output(result)


def refusal(peer, config, *options):
    output = run(peer, config, *options, code=1)
    assert output.text == ""
    assert "standard input" in output.said
    return output.said
