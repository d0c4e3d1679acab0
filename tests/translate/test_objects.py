"""Fields of objects that no scenario reaches, and shapes that only other writers produce."""

import pytest

from tests.admission.builders import GPU, document, node, pod_spec, workload
from trainshed.api import keys, kinds
from trainshed.api.objects import with_metadata, with_status
from trainshed.scheduler import specs
from trainshed.translate import words, workloads
from trainshed.translate.setup import Setup


def test_an_assignment_that_kueue_compressed_is_read_in_full():
    hosts = {"individual": {"prefix": "gpu-", "suffix": ".lab", "roots": ["1", "2"]}}
    slices = [
        {"domainCount": 2, "valuesPerLevel": [{"universal": "a"}, hosts], "podCounts": {"individual": [2, 1]}},
        {"domainCount": 1, "valuesPerLevel": [{"universal": "b"}, {"universal": "x"}], "podCounts": {"universal": 1}},
    ]
    assignment = {"name": "node", "topologyAssignment": {"levels": ["rack", "host"], "slices": slices}}
    stored = with_metadata(workload("a", "vision", 1, pods=4), creationTimestamp="2026-01-01T00:00:00Z")

    admission = workloads.read_admission(
        with_status(stored, admission={"clusterQueue": "vision", "podSetAssignments": [assignment]})
    )

    assert admission.pod_sets[0].count == 4
    assert [(domain.values, domain.count) for domain in admission.pod_sets[0].topology.domains] == [
        (("a", "gpu-1.lab"), 2),
        (("a", "gpu-2.lab"), 1),
        (("b", "x"), 1),
    ]
    rewritten = with_status(stored, admission=workloads.admission(admission))
    assert workloads.read_admission(rewritten) == admission


def test_a_pods_constraints_reach_the_scheduler():
    term = {"matchExpressions": [{"key": "memory", "operator": "Gt", "values": ["40"]}]}
    pod = {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}},
        "tolerations": [{"key": "spot", "operator": "Exists"}, {"key": "team", "value": "a", "effect": "NoSchedule"}],
    }
    request = {"preferred": "block", "podSetSliceRequiredTopology": "rack", "podSetSliceSize": 2}

    [pod_set] = workloads.pod_sets(workload("a", "vision", 1, pod=pod, pod_set={"topologyRequest": request}))

    assert pod_set.affinity == (specs.NodeTerm((specs.Requirement("memory", specs.Operator.GT, ("40",)),)),)
    assert pod_set.tolerations == (specs.Toleration("spot"), specs.Toleration("team", "a", "NoSchedule"))
    assert pod_set.topology == specs.TopologyRequest(preferred="block", slices=(specs.Slice("rack", 2),))


def test_an_index_label_alone_asks_for_no_topology():
    labelled = workload("a", "vision", 1, pod_set={"topologyRequest": {"podIndexLabel": "index"}})

    assert workloads.pod_sets(labelled)[0].topology is None


def test_a_pod_seen_before_its_node_is_counted_and_a_heartbeat_is_no_news():
    setup, box = Setup(), node("box", 4)
    stranger = document(kinds.POD, "stranger", spec=pod_spec(1, nodeName="box"))
    assert setup.update(kinds.POD, "default", "stranger", stranger) == []

    [event] = setup.update(kinds.NODE, "", "box", box)

    assert event.spec.used_by_others == {GPU: 1, "pods": 1}
    assert setup.update(kinds.NODE, "", "box", with_status(box, conditions=[{"type": "Ready", "status": "True"}])) == []
    [event] = setup.update(kinds.NODE, "", "box", with_status(box, conditions=[{"type": "Ready", "status": "Unknown"}]))
    assert not event.spec.schedulable


def test_a_pod_that_names_its_gpus_blocks_those_very_ones():
    setup = Setup()
    setup.update(kinds.NODE, "", "box", node("box", 4))
    stranger = document(kinds.POD, "stranger", annotations={keys.DEVICES: "box-2"}, spec=pod_spec(1, nodeName="box"))

    [event] = setup.update(kinds.POD, "default", "stranger", stranger)

    assert event.spec.unavailable_devices == {"box-2": "in use by pod default/stranger"}
    assert GPU not in event.spec.used_by_others


@pytest.mark.parametrize(
    ("value", "resource", "text"),
    [
        (1, GPU, "1 GPU"),
        (0, GPU, "0 GPUs"),
        (500, "cpu", "0.5 CPUs"),
        (10_000, "cpu", "10 CPUs"),
        (16 * 2**30, "memory", "16Gi of memory"),
        (16 * 2**30 - 400_000_001, "memory", "15.6Gi of memory"),
        (2, "amd.com/gpu", "2 of amd.com/gpu"),
    ],
)
def test_amounts_read_as_people_say_them(value, resource, text):
    assert words.amount(value, resource) == text


def test_a_long_list_is_cut_and_says_by_how_much():
    assert words.listed("abc") == "a, b and c"
    assert words.listed("abcdef") == "a, b, c, d and 2 more"
    assert words.listed("ab", total=40) == "a, b and 38 more"
