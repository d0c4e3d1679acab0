"""What the importers print, on a real server."""

import pytest
import yaml

from tests.importers.command import DETERMINED, YUNIKORN, corpus_text, run
from trainshed.api import keys

TEAMS = """
partitions:
  - name: default
    queues:
      - name: lab
        submitacl: "*"
        properties: {preemption.delay: 1ms}
        queues:
          - name: Vision_Team
            resources: {guaranteed: {nvidia.com/gpu: 4}, max: {nvidia.com/gpu: 6}}
"""


@pytest.mark.parametrize(
    ("peer", "name"), [*(("determined", name) for name in DETERMINED), *(("yunikorn", name) for name in YUNIKORN)]
)
def test_each_configuration_of_the_corpus_applies_to_a_fresh_server(shared_shed, peer, name):
    output = run(peer, corpus_text(f"{peer}/{name}.yaml"))

    assert len(shared_shed("apply", "--dry-run", "-f", "-", input=output.text).stdout.splitlines()) == len(
        output.objects
    )


@pytest.mark.parametrize("options", [("--gpus", 8), ()])
def test_a_yunikorn_queue_takes_its_guarantee_back_and_stops_at_its_max(shed, options):
    shed.apply(run("yunikorn", TEAMS, *options).text)
    shed.submit("stray", "exec sleep 600", "--gpus", 8)
    shed.until("stray", "Running")

    shed.submit("owner", "true", "--queue", "root.lab.vision-team", "--gpus", 4, "--cpus", 1, "--memory", "64Mi")

    shed.until("owner", "Succeeded")
    assert shed.job("stray")["preemptions"] == 1
    assert "6" in shed("run", "--queue", "root.lab.vision-team", "--gpus", 7, "--", "true", code=1).stderr


def test_yunikorns_jobs_are_admitted_by_the_queues_that_their_paths_name(shed):
    shed.apply(run("yunikorn", corpus_text("yunikorn/own-gpu-queues.yaml"), "-n", "speech").text)
    job = yaml.safe_load(corpus_text("yunikorn/own-tfjob-two-groups-soft.yaml"))
    replicas = job["spec"]["tfReplicaSpecs"]
    for replica in replicas.values():
        resources = {"limits": replica["template"]["spec"]["containers"][0]["resources"]["limits"]}
        resources["limits"] |= {"cpu": "1", "memory": "64Mi"}
        replica["template"]["spec"]["containers"][0] |= {"command": ["true"], "resources": resources}
    job["metadata"]["labels"] = {keys.QUEUE_NAME: replicas["PS"]["template"]["metadata"]["labels"]["queue"]}

    shed.apply(job)

    shed.until("ranker-7", "Succeeded", "speech", queue="root.research.speech")


def test_a_namespace_gets_its_own_queue_under_yunikorns_tag_rule(shed):
    shed.apply(run("yunikorn", corpus_text("yunikorn/namespace-queues.yaml")).text)

    shed("run", "-n", "development", "--name", "probe", "--gpus", 1, "--", "true")

    path = "/apis/kueue.x-k8s.io/v1beta2/namespaces/development/localqueues/default"
    with shed.api() as api:
        assert api.get(path).json()["spec"]["clusterQueue"] == "root.development"


def test_determineds_pools_divide_one_machine_and_give_jobs_their_defaults(shed):
    config = yaml.safe_load(corpus_text("determined/own-new-0.14-round-robin.yaml"))
    config["task_container_defaults"] = {"environment_variables": ["SITE=$(lab)", "HF_TOKEN=hunter2"]}
    shed.apply(run("determined", config, "--gpus", 6, "--gpus", "tools=2").text)
    script = ("--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES $SITE $HF_TOKEN")

    assert "0,1,2,3,4,5 $(lab) hunter2" in shed("run", "--gpus", 6, *script).stdout
    assert "6,7 $(lab) hunter2" in shed("run", "--pool", "tools", "--gpus", 2, *script).stdout


def test_determineds_default_pool_takes_the_place_of_the_built_in_queue(shed):
    shed.apply(run("determined", corpus_text("determined/priority.devcluster.yaml")).text)

    shed.submit("whole", "true", "--gpus", 8)

    shed.until("whole", "Succeeded", queue="default")
    assert [pool["name"] for pool in shed.json("pools")] == ["default"]


@pytest.mark.parametrize("order", [1, -1])
def test_neither_import_takes_the_default_queue_from_the_other(shed, order):
    imports = [run("determined", corpus_text("determined/priority.devcluster.yaml")), run("yunikorn", TEAMS)]
    first, second = imports[::order]
    shed.apply(first.text)

    refusal = shed.apply(second.text, code=1).stderr

    assert {1: "belongs to the pool default", -1: 'is named "default" already'}[order] in refusal
    shed("run", "--gpus", 8, "--", "true")
