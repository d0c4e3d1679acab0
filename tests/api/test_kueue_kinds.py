import pytest

from tests.api.builders import (
    COHORT,
    FLAVOR,
    GPU,
    LOCAL_QUEUE,
    QUEUE,
    TOPOLOGY,
    WORKLOAD,
    admitted,
    condition,
    edited,
    group,
    prepared,
    refusal,
    template,
)
from trainshed.api import configuration, documents, keys, kinds, references
from trainshed.api.errors import Invalid

V1BETA1 = {"apiVersion": "kueue.x-k8s.io/v1beta1"}
QUOTA = "spec.resourceGroups[0].flavors[0].resources[0]"
POD_SET = "spec.podSets[0]"
ASSIGNMENT = "status.admission.podSetAssignments[0]"
HIGH = {"group": "kueue.x-k8s.io", "kind": "WorkloadPriorityClass", "name": "high"}


def test_a_queue_gets_kueues_defaults_and_keeps_the_rest_as_written():
    assert prepared(QUEUE)["spec"] == QUEUE["spec"] | {
        "queueingStrategy": "BestEffortFIFO",
        "stopPolicy": "None",
        "flavorFungibility": {"whenCanBorrow": "MayStopSearch", "whenCanPreempt": "TryNextFlavor"},
        "preemption": {
            "withinClusterQueue": "Never",
            "reclaimWithinCohort": "Never",
            "borrowWithinCohort": {"policy": "Never"},
        },
    }


@pytest.mark.parametrize(
    ("doc", "field", "value"),
    [
        (QUEUE, "spec.resourceGroups", [group(f"r{n}", f"f{n}") for n in range(17)]),
        (QUEUE, "spec.resourceGroups[0].flavors", []),
        (QUEUE, f"{QUOTA}.name", "cpu"),
        (QUEUE, f"{QUOTA}.lendingLimit", 5),
        (QUEUE, f"{QUOTA}.borrowingLimit", -1),
        (edited(QUEUE, {"spec.cohortName": None}), f"{QUOTA}.borrowingLimit", 0),
        (COHORT, f"{QUOTA}.lendingLimit", 1),
        (edited(QUEUE, {"spec.resourceGroups[1]": group("cpu")}), "spec.resourceGroups[1].flavors[0].name", "a100"),
        (edited(QUEUE, {"spec.resourceGroups[1]": group(GPU, "b")}), "spec.resourceGroups[1].coveredResources[0]", GPU),
        (QUEUE, "spec.fairSharing.weight", "1n"),
        (QUEUE, "spec.preemption.borrowWithinCohort.policy", "LowerPriority"),
        (QUEUE, "spec.flavorFungibility.preference", "PreemptionOverBorrowing"),
        (QUEUE, "spec.flavorFungibility.whenCanBorrow", "Borrow"),
        (QUEUE, "spec.admissionChecksStrategy", {"admissionChecks": [{"name": "a"}]}),
        (edited(QUEUE, V1BETA1 | {"spec.cohortName": None}), "spec.admissionChecks", ["a"]),
        (QUEUE, f"metadata.annotations[{keys.MIN_RUN_TIME}]", "10"),
        (QUEUE, f"metadata.annotations[{keys.MAX_GPUS_PER_USER}]", "-1"),
        (QUEUE, f"metadata.annotations[{keys.GRACE}]", "10s"),
        (FLAVOR, "spec.nodeLabels", dict.fromkeys("abcdefghi", "x")),
        (edited(FLAVOR, {"spec.topologyName": "t"}), "spec.nodeLabels", {}),
        (edited(TOPOLOGY, {"spec.levels[1]": {}}), "spec.levels[1].nodeLabel", "rack"),
        (edited(TOPOLOGY, {"spec.levels[1]": {"nodeLabel": "b"}}), "spec.levels[0].nodeLabel", keys.HOSTNAME),
        (WORKLOAD, "spec.podSets", []),
        (WORKLOAD, f"{POD_SET}.count", -1),
        (WORKLOAD, f"{POD_SET}.minCount", 5),
        (WORKLOAD, f"{POD_SET}.template.spec.containers[0].resources.requests[pods]", 1),
        (WORKLOAD, f"{POD_SET}.topologyRequest", {"required": "rack", "preferred": "rack"}),
        (WORKLOAD, f"{POD_SET}.topologyRequest.podSetSliceSize", 2),
        (edited(WORKLOAD, {"spec.podSets[1]": {"template": template()}}), "spec.podSets[1].name", "main"),
        (
            edited(WORKLOAD, {f"{POD_SET}.minCount": 1, "spec.podSets[1]": {"name": "b", "template": template()}}),
            "spec.podSets[1].minCount",
            1,
        ),
        (edited(WORKLOAD, {"spec.priorityClassRef": HIGH}), "spec.priority", None),
        (WORKLOAD, "spec.maximumExecutionTimeSeconds", 0),
    ],
)
def test_each_rule_names_its_field(doc, field, value):
    assert list(refusal(edited(doc, {field: value}))) == [field]


URGENT = admitted(edited(WORKLOAD, {"spec.priorityClassRef": HIGH, "spec.priority": 9}))


@pytest.mark.parametrize(
    ("old", "field", "value"),
    [
        (LOCAL_QUEUE, "spec.clusterQueue", "other"),
        (edited(FLAVOR, {"spec": {"topologyName": "t", "nodeLabels": {"a": "b"}}}), "spec.topologyName", None),
        (TOPOLOGY, "spec.levels[0].nodeLabel", "block"),
        (URGENT, f"{POD_SET}.count", 2),
        (URGENT, "spec.queueName", "other"),
        (URGENT, "spec.maximumExecutionTimeSeconds", 60),
    ],
)
def test_immutable_fields(old, field, value):
    assert "immutable" in refusal(edited(old, {field: value}), old)[field]


def test_an_admitted_workload_can_change_priority_and_survives_a_typed_clients_respelling():
    changes = {
        "spec.priority": 1,
        "spec.priorityClassRef.name": "low",
        f"{POD_SET}.template.metadata": {"creationTimestamp": None},
        f"{POD_SET}.template.spec.containers[0].resources.requests[{GPU}]": "1",
        "status": {},
    }
    stored = prepared(edited(URGENT, changes), URGENT)
    assert (stored["spec"]["priority"], stored["status"]) == (1, URGENT["status"])


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("status.admission", None),
        ("status.admission.clusterQueue", "other"),
        (f"{ASSIGNMENT}.name", "stranger"),
        (f"{ASSIGNMENT}.resourceUsage[{GPU}]", "3"),
        ("status.reclaimablePods", []),
        ("status.reclaimablePods[0].count", 5),
        ("status.conditions[0].lastTransitionTime", "yesterday"),
    ],
)
def test_a_workloads_status_has_rules_too(field, value):
    old = edited(admitted(), {"status.reclaimablePods": [{"name": "main", "count": 2}]})
    with pytest.raises(Invalid) as caught:
        documents.prepare_status(kinds.WORKLOAD, edited(old, {field: value}), old)
    assert field in dict(caught.value.causes)


def test_a_status_write_changes_nothing_else_and_keeps_its_own_version():
    old = edited(admitted(), {"metadata.resourceVersion": "2"})
    released = {"status": {"conditions": [condition("QuotaReserved", "False")]}, "metadata.resourceVersion": "1"}
    written = edited(old, released | {"spec.queueName": "other", "metadata.labels[a]": "b"})
    assert documents.prepare_status(kinds.WORKLOAD, written, old) == edited(old, released)


def test_a_v1beta1_queue_is_stored_as_v1beta2_and_served_as_either():
    spelling = {"spec.cohortName": None, "spec.cohort": "c", "spec.flavorFungibility.whenCanBorrow": "Borrow"}
    stored = prepared(edited(QUEUE, V1BETA1 | spelling))
    assert stored == prepared(QUEUE)
    served = documents.served(kinds.CLUSTER_QUEUE, stored, "v1beta1")
    assert (served["spec"]["cohort"], prepared(served)) == ("c", stored)


def test_a_workload_and_its_status_survive_the_trip_through_v1beta1():
    values = [{"universal": "r1"}, {"individual": {"prefix": "n", "roots": ["1", "2"]}}]
    slices = [{"domainCount": 2, "valuesPerLevel": values, "podCounts": {"universal": 2}}]
    topology = {f"{ASSIGNMENT}.topologyAssignment": {"levels": ["rack", "host"], "slices": slices}}
    stored = edited(URGENT, topology | {"status.accumulatedPastExecutionTimeSeconds": 7})

    served = documents.served(kinds.WORKLOAD, stored, "v1beta1")

    assert served["spec"]["priorityClassSource"] == "kueue.x-k8s.io/workloadpriorityclass"
    assert served["status"]["accumulatedPastExexcutionTimeSeconds"] == 7
    domains = served["status"]["admission"]["podSetAssignments"][0]["topologyAssignment"]["domains"]
    assert domains == [{"values": ["r1", "n1"], "count": 2}, {"values": ["r1", "n2"], "count": 2}]
    assert prepared(served, stored) == stored
    written = documents.prepare_status(kinds.WORKLOAD, served, stored)
    assert documents.served(kinds.WORKLOAD, written, "v1beta1") == served


@pytest.mark.parametrize(("parent", "cycle"), [("x", "x -> x"), ("grandchild", "x -> grandchild -> child -> x")])
def test_v3_a_cohort_cannot_be_its_own_ancestor(parent, cycle):
    tree = {"child": {"spec": {"parentName": "x"}}, "grandchild": {"spec": {"parentName": "child"}}}
    references.check_cohort_tree(edited(COHORT, {"spec.parentName": "elsewhere"}), tree.get)
    with pytest.raises(Invalid, match=rf"spec.parentName: would make a cycle \({cycle}\)"):
        references.check_cohort_tree(edited(COHORT, {"spec.parentName": parent}), tree.get)


def load(version="v1beta2", **sections):
    return configuration.load({"apiVersion": f"config.kueue.x-k8s.io/{version}", "kind": "Configuration", **sections})


def test_a_configuration_names_what_it_ignores():
    settings, warnings = load(fairSharing={}, admissionFairSharing={"usageHalfLifeTime": "168h"}, webhook={"port": 1})
    assert settings.fair_sharing.preemption_strategies == ["LessThanOrEqualToFinalShare", "LessThanInitialShare"]
    assert (settings.admission_fair_sharing.half_life_seconds, settings.wait_for_pods_ready) == (604800, None)
    assert warnings == ["webhook is ignored: it sets up Kueue's own process"]


def test_a_v1beta1_configuration_needs_its_switches():
    settings, warnings = load("v1beta1", fairSharing={}, waitForPodsReady={"enable": True})
    assert (settings.fair_sharing, settings.wait_for_pods_ready.block_admission) == (None, True)
    assert warnings == ["fairSharing is ignored: fairSharing.enable is not true"]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"fairsharing": {}}, 'did you mean "fairSharing"'),
        ({"fairSharing": {"preemptionStrategies": []}}, "fairSharing.preemptionStrategies: must be"),
        ({"waitForPodsReady": {"timeout": "5"}}, "waitForPodsReady.timeout: '5' has no unit"),
        ({"trainshed": {"reserveAfter": "30"}}, "trainshed.reserveAfter: '30' has no unit"),
        ({"resources": {"excludeResourcePrefixes": ["a"]}}, "resources: .* not supported"),
    ],
)
def test_a_bad_configuration_is_refused_by_field(sections, message):
    with pytest.raises(Invalid, match=message):
        load(**sections)
