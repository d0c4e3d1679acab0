"""From pools and nodes to flavors, queues and gangs."""

import pytest

from tests.jobs.builders import builtin, prepared, train_job
from tests.pools.test_commands import pool
from trainshed import jobs
from trainshed.api import documents, keys, kinds
from trainshed.api.errors import Invalid
from trainshed.api.manifests import Manifest
from trainshed.jobs.defaults import with_defaults
from trainshed.simulator.site import Site
from trainshed.translate import pools

ELASTIC = {
    "type": "command",
    "command": {"launch": ["launch"], "list": ["list"], "end": ["end"]},
    "maxInstances": 3,
    "nodeShape": {"resources": {"cpu": 8, "memory": "64Gi", keys.GPU: 4}},
}


def node(name, gpus, **labels):
    status = {"allocatable": {"cpu": "8", "memory": "64Gi", keys.GPU: str(gpus)}}
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}, "status": status}


def queues(*given, nodes=()):
    """By pool: its cohort, and its GPU quota in each flavor, in order."""
    found = {}
    for obj in pools.objects(pools.readable(given), nodes):
        spec = documents.prepare(documents.kind_of(obj), obj)[0]["spec"]
        for group in spec.get("resourceGroups", ()):
            quotas = [(flavor["name"], int(flavor["resources"][0]["nominalQuota"])) for flavor in group["flavors"]]
            found[obj["metadata"]["name"]] = spec.get("cohortName"), quotas
    return found


def test_each_node_counts_in_the_pool_that_selects_it_most_closely():
    nodes = [node("a", 8, gpu="a100"), node("b", 4, gpu="a100", rack="1"), node("c", 2), node("d", 1)]
    nodes[3]["metadata"]["labels"] = {keys.POOL: "labelled"}
    selectors = {"a100": {"gpu": "a100"}, "rack": {"gpu": "a100", "rack": "1"}, "rest": {}}

    found = queues(pool("labelled"), *(pool(name, nodeSelector=s) for name, s in selectors.items()), nodes=nodes)

    assert found == {name: (None, [(name, n)]) for name, n in {"a100": 8, "rack": 4, "rest": 2, "labelled": 1}.items()}


def test_pools_borrow_in_their_fall_backs_order_and_then_within_their_cohort():
    found = queues(
        pool("spot", provisioner=ELASTIC, fallback=["on-demand", "missing"], cohortName="lab"),
        pool("on-demand", provisioner=ELASTIC),
        pool("ours", cohortName="lab"),
        pool("faulty", cohortName="lab", gpus=[]),
    )

    assert found == {
        "spot": ("lab", [("spot", 12), ("on-demand", 0), ("ours", 0)]),
        "on-demand": ("lab", [("on-demand", 12)]),
        "ours": ("lab", [("ours", 0), ("spot", 0)]),
    }


def test_a_simulation_gives_a_pool_its_queue():
    site = Site(Manifest(document, "site.yaml") for document in (node("a", 8), pool("all", nodeSelector={})))

    assert ([n.pool.name for n in site.nodes], [q.policy for q in site.queues]) == (["all"], ["Priority"])


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"gpus": [0, "0"]}, "spec.gpus[1]"),
        ({"gpus": [0], "nodeSelector": {}}, "spec.nodeSelector"),
        ({"scheduler": {"type": "FairShare", "preemption": True}}, "spec.scheduler.preemption"),
        ({"fallback": ["p"]}, "spec.fallback"),
        ({"defaultFor": ["Aux"], "maxAuxPerNode": 0}, "spec.maxAuxPerNode"),
        ({"taskDefaults": {"sharedMemory": "lots"}}, "spec.taskDefaults.sharedMemory"),
    ],
)
def test_a_pool_that_contradicts_itself_is_refused(spec, field):
    with pytest.raises(Invalid) as refusal:
        documents.prepare(kinds.RESOURCE_POOL, pool("p", **spec))

    assert [cause.field for cause in refusal.value.causes] == [field]


@pytest.mark.parametrize(("image", "expected"), [(None, "pool"), ("own", "own")])
def test_task_defaults_yield_to_the_job_and_only_the_image_beats_the_runtime(image, expected):
    job = train_job(env=[{"name": "A", "value": "job"}], **({"image": image} if image else {}))
    variables = [{"name": name, "value": "pool"} for name in "AB"]
    defaults = {"image": "pool", "env": variables, "sharedMemory": "4Gi", "grace": "1h"}

    gang = with_defaults(jobs.describe(prepared(job), prepared(builtin("torch-distributed"))), defaults)

    spec = jobs.pods(gang, jobs.Launch(0, {"node": 1}, None))[0]["spec"]
    (container,) = spec["containers"]
    assert container["image"] == expected
    assert {v["name"]: v["value"] for v in container["env"] if v["name"] in "AB"} == {"A": "job", "B": "pool"}
    assert [volume["emptyDir"]["sizeLimit"] for volume in spec["volumes"]] == ["4Gi"]
    assert spec["terminationGracePeriodSeconds"] == 3600
