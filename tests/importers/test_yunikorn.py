import pytest
import yaml

from tests.importers.command import corpus_text, refusal, run
from trainshed.api import keys

GPU = keys.GPU


def tree(*queues, **partition):
    return {"partitions": [{"name": "default", "queues": [queue("root", *queues, submitacl="*")], **partition}]}


def queue(name, *children, guaranteed=None, max=None, **more):
    resources = {key: value for key, value in (("guaranteed", guaranteed), ("max", max)) if value}
    return {"name": name, "queues": list(children), "resources": resources, **more}


def quota(spec, resource=GPU):
    (found,) = (q for q in spec["resourceGroups"][0]["flavors"][0]["resources"] if q["name"] == resource)
    return found["nominalQuota"], found.get("borrowingLimit")


def annotations(output, name):
    return output.all("ClusterQueue")[name]["metadata"]["annotations"]


def test_a_parent_keeps_only_what_its_children_are_not_guaranteed():
    output = run("yunikorn", corpus_text("yunikorn/own-gpu-queues.yaml"), "--gpus", 40)

    assert quota(output.spec("Cohort", "root")) == ("8", None)
    assert quota(output.spec("Cohort", "root.research")) == ("4", "16")
    vision = output.spec("ClusterQueue", "root.research.vision")
    assert (vision["cohortName"], quota(vision), quota(vision, "cpu")) == ("root.research", ("8", "16"), ("64", "128"))
    assert quota(output.spec("ClusterQueue", "root.research.speech"), "memory") == ("128Gi", None)
    assert annotations(output, "root.research.vision") == {
        "yunikorn.apache.org/queue": "root.research.vision",
        keys.PREEMPTION_DELAY: "60s",
        keys.MAX_RUNNING_JOBS: "10",
        keys.MAX_JOBS_PER_USER: "3",
        keys.MAX_GPUS_PER_USER: "8",
    }
    assert "queue root.research: properties[preemption.policy]: is not carried over" in output.said


def test_guarantees_beyond_the_cluster_are_kept_and_named():
    output = run("yunikorn", tree(queue("a", guaranteed={GPU: 16})), "--gpus", 8)

    assert quota(output.spec("Cohort", "root")) == ("0", None)
    assert "guaranteed 16 GPUs and there are 8" in output.said


def test_what_a_guarantee_leaves_out_does_not_make_its_jobs_borrow():
    capped = queue("capped", queue("b", guaranteed={GPU: 2}), max={"vcore": 8})
    output = run("yunikorn", tree(queue("a", guaranteed={GPU: 2}, max={"vcore": 4}), capped))

    a, b = (output.spec("ClusterQueue", name) for name in ("root.a", "root.capped.b"))
    assert (quota(a, "cpu"), quota(a, "memory"), quota(b, "cpu")) == (("4", "0"), ("1Pi", None), ("0", None))
    assert "root.capped.b: resources.guaranteed: root.capped caps cpu" in output.said


def test_a_config_map_gives_what_its_text_does():
    text = corpus_text("yunikorn/resource-limits-configmap.yaml")
    wrapped = run("yunikorn", text)

    assert wrapped.text == run("yunikorn", yaml.safe_load(text)["data"]["queues.yaml"]).text
    assert "data[log.level]" in wrapped.said
    assert "queue root.tenants.group-a: adminacl: is not carried over" in wrapped.said


def test_preemption_properties_and_limits_are_inherited():
    each_user = [{"users": ["*"], "maxapplications": 4, "maxresources": {GPU: 2, "vcore": 8}}]
    safe = queue("safe", queue("a"), properties={"preemption.policy": "disabled", "preemption.delay": "2m"})
    output = run("yunikorn", tree(safe, queue("meek", properties={"preemption.policy": "fence"}), limits=each_user))

    assert annotations(output, "root.safe.a").items() >= {
        (keys.MIN_RUN_TIME, "3650d"),
        (keys.PREEMPTION_DELAY, "2m"),
        (keys.MAX_JOBS_PER_USER, "4"),
        (keys.MAX_GPUS_PER_USER, "2"),
    }
    assert output.spec("ClusterQueue", "root.meek")["preemption"]["reclaimWithinCohort"] == "Never"
    assert "limits[0]: applies to each queue below by itself" in output.said
    assert "limits[0].maxresources[vcore]: is not carried over" in output.said


def test_a_partition_without_preemption_takes_nothing_back():
    output = run("yunikorn", tree(queue("a"), preemption={"enabled": False}))

    assert {q["spec"]["preemption"]["reclaimWithinCohort"] for q in output.all("ClusterQueue").values()} == {"Never"}


def test_names_are_made_valid_and_stay_distinct():
    written = ["Team_A", "team-a", "team:a", "ops@lab", "_", "x" * 64, "x" * 63 + "y", 2024]
    output = run("yunikorn", tree(*map(queue, written)))

    names = set(output.all("LocalQueue"))
    assert len(names) == len(written)
    assert {"root.team-a", "root.ops-lab", "root.2024"} < names
    assert max(map(len, names)) == 63
    assert "queue root.ops@lab: name: cannot be a name here; have jobs ask for root.ops-lab" in output.said


def test_rules_for_namespaces_and_a_fixed_queue_route_jobs_that_name_none():
    rules = [
        {"name": "provided"},
        {"name": "tag", "value": "namespace", "parent": {"name": "fixed", "value": "teams"}},
        {"name": "user"},
        {"name": "fixed", "value": "root.rest"},
    ]
    output = run("yunikorn", tree(queue("teams", queue("vision")), queue("rest"), placementrules=rules))

    local = output.all("LocalQueue")
    assert (local["default"]["metadata"]["namespace"], local["default"]["spec"]["clusterQueue"]) == (
        "vision",
        "root.teams.vision",
    )
    assert local["root.rest"]["spec"]["clusterQueue"] == "default"
    assert list(output.all("Namespace")) == ["vision"]
    assert [line.split(": ")[2] for line in output.said.splitlines()] == ["placementrules[2]"]


def test_limits_that_yunikorn_would_refuse_are_named_and_stop_nothing():
    said = run("yunikorn", corpus_text("yunikorn/core-limit.yaml")).said

    assert 'limits[2].groups: YuniKorn would refuse this: appdev comes after "*"' in said
    assert "level2-3: limits[0]: YuniKorn would refuse this: user@domain may use more here" in said


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            tree(queue("a", guaranteed={GPU: 9}, max={GPU: 8})),
            "root.a: resources.guaranteed[nvidia.com/gpu]: 9 is more",
        ),
        (
            tree(queue("a", queue("b", queue("c", max={"vcore": 3})), max={"vcore": "2500m"})),
            "root.a.b.c: resources.max[vcore]: 3 is more than the max of root.a, 2500m",
        ),
        (
            tree(queue("a", queue("b", guaranteed={GPU: 2}), queue("c", guaranteed={GPU: 2}), guaranteed={GPU: 3})),
            "root.a: its children's guaranteed nvidia.com/gpu: 4 is more than its own, 3",
        ),
        (tree(queue("a", queue("b"), maxapplications=2)), "root.a.b: maxapplications: must be from 1 to 2"),
        (tree(queue("a"), queue("A")), "root.a: name: is given to two queues"),
        (tree(queue("a.b")), 'name: "a.b" must be letters, digits'),
        (tree(queue("a", max={"memory": "4GB"})), "resources.max[memory]: '4GB' has an unknown unit; write 4Gi"),
        (tree(queue("a", maxApplications=2)), 'maxApplications: unknown field; did you mean "maxapplications"'),
        (tree(queue("a", submitacl="a b c")), "submitacl: has more than one space"),
        (tree(queue("a", limits=[{"users": ["ada"]}])), "limits[0]: limits nothing"),
        (tree(placementrules=[{"name": "fixed", "value": "a"}]), "leads to root.a, which does not exist"),
        (tree(placementrules=[{"name": "tag"}]), "placementrules[0].value: is required"),
        ({"partitions": [{"queues": [queue("root", max={GPU: 8})]}]}, "the root is as large as the cluster"),
        ({"partitions": [{"queues": []}, {"name": "Default", "queues": []}]}, "partition default: is given twice"),
        ({"apiVersion": "v1", "kind": "ConfigMap", "data": {}}, "one ConfigMap that has it under data"),
        ("", "is empty"),
    ],
)
def test_bad_input_is_refused_with_its_field(config, expected):
    assert expected in refusal("yunikorn", config)
