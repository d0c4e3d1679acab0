"""Kueue's recorded decisions, replayed against the scheduler alone."""

import json
from fractions import Fraction
from pathlib import Path

import pytest

from trainshed.api import pods, quantity
from trainshed.scheduler import Scheduler, events, specs
from trainshed.scheduler.effects import Admit, Evict

CASES = [json.loads(line) for line in (Path(__file__).parents[1] / "conformance/kueue/cases.jsonl").open()]


def groups(spec):
    def quota(entry):
        fields = ("nominalQuota", "borrowingLimit", "lendingLimit")
        return specs.Quota(*(quantity.parse(entry[f], entry["name"]) if f in entry else None for f in fields))

    return tuple(
        specs.ResourceGroup(
            tuple(group["coveredResources"]),
            tuple(
                specs.FlavorQuotas(f["name"], {r["name"]: quota(r) for r in f["resources"]}) for f in group["flavors"]
            ),
        )
        for group in spec.get("resourceGroups", ())
    )


def weight(spec):
    return Fraction(quantity.parse(spec.get("fairSharing", {}).get("weight", 1), "cpu"), 1000)


def tolerations(spec):
    return tuple(
        specs.Toleration(
            t.get("key", ""), None if t.get("operator") == "Exists" else t.get("value", ""), t.get("effect", "")
        )
        for t in spec.get("tolerations", ())
    )


def namespace_selector(spec):
    if "namespaceSelector" not in spec:
        return None
    labels = spec["namespaceSelector"].get("matchLabels", {})
    return tuple(specs.Requirement(key, specs.Operator.IN, (value,)) for key, value in labels.items())


def cluster_queue(name, spec):
    preemption, fungibility = spec.get("preemption", {}), spec.get("flavorFungibility", {})
    borrowing = preemption.get("borrowWithinCohort", {})
    return specs.ClusterQueueSpec(
        name,
        spec.get("cohortName"),
        groups(spec),
        namespace_selector=namespace_selector(spec),
        strategy=specs.Strategy(spec.get("queueingStrategy", "BestEffortFIFO")),
        stop_policy=specs.StopPolicy(spec.get("stopPolicy", "None")),
        preemption=specs.PreemptionPolicy(
            specs.Preempt(preemption.get("withinClusterQueue", "Never")),
            specs.Preempt(preemption.get("reclaimWithinCohort", "Never")),
            specs.Preempt(borrowing.get("policy", "Never")),
            borrowing.get("maxPriorityThreshold"),
        ),
        fungibility=specs.Fungibility(
            fungibility.get("whenCanBorrow") == "TryNextFlavor",
            fungibility.get("whenCanPreempt") != "MayStopSearch",
            fungibility.get("preference") == "PreemptionOverBorrowing",
        ),
        weight=weight(spec),
    )


def configure(scheduler, manifest):
    name, spec = manifest["metadata"]["name"], manifest.get("spec", {})
    match manifest["kind"]:
        case "ResourceFlavor":
            taints = tuple(specs.Taint(**taint) for taint in spec.get("nodeTaints", ()))
            flavor = specs.FlavorSpec(name, spec.get("nodeLabels", {}), taints, tolerations(spec))
            scheduler.handle(events.FlavorUpserted(flavor))
        case "Cohort":
            cohort = specs.CohortSpec(name, spec.get("parentName"), groups(spec), weight(spec))
            scheduler.handle(events.CohortUpserted(cohort))
        case "ClusterQueue":
            scheduler.handle(events.ClusterQueueUpserted(cluster_queue(name, spec)))
        case "LocalQueue":
            local = specs.LocalQueueSpec(
                "ns", name, spec["clusterQueue"], specs.StopPolicy(spec.get("stopPolicy", "None"))
            )
            scheduler.handle(events.LocalQueueUpserted(local))


def pod_set(entry):
    pod = entry["template"]["spec"]
    required = pod.get("affinity", {}).get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution", {})
    affinity = tuple(
        specs.NodeTerm(
            tuple(
                specs.Requirement(e["key"], specs.Operator(e["operator"]), tuple(e.get("values", ())))
                for e in term["matchExpressions"]
            )
        )
        for term in required.get("nodeSelectorTerms", ())
    )
    return specs.PodSet(
        entry["name"],
        entry["count"],
        pods.requests(pod),
        entry.get("minCount"),
        pod.get("nodeSelector", {}),
        affinity,
        tolerations(pod),
    )


def workload(manifest, now):
    name, spec = manifest["metadata"]["name"], manifest["spec"]
    pod_sets = tuple(map(pod_set, spec["podSets"]))
    priority, active = spec.get("priority", 0), spec.get("active", True)
    return specs.WorkloadSpec(name, "ns", name, spec["queueName"], pod_sets, priority, created=now, active=active)


def settle(scheduler, admitted, stop):
    """Play the job controller until nothing moves, and return who was preempted under which rules."""
    preempted, stopping = {}, []
    while True:
        for effect in scheduler.schedule():
            match effect:
                case Admit(uid, admission):
                    admitted[uid] = {p.name: {"count": p.count, "flavors": p.flavors} for p in admission.pod_sets}
                case Evict(uid, cause):
                    preempted[uid] = f"{preempted.get(uid, '')} {cause.rule}".strip()
                    stopping.append(uid)
        if not stopping:
            return preempted
        for uid in stop(stopping):
            stopping.remove(uid)
            del admitted[uid]
            scheduler.handle(events.GangStopped(uid))


STOPS = {"together": list, "first-first": lambda uids: uids[:1], "last-first": lambda uids: uids[-1:]}


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_decides_as_kueue_did(case, stop):
    scheduler = Scheduler(specs.Settings(fair_sharing=case["fairSharing"]))
    for manifest in case["manifests"]:
        configure(scheduler, manifest)
    admitted, assigned = {}, {}
    for now, step in enumerate(case["steps"], 1):
        scheduler.handle(events.TimePassed(now))
        if "submit" in step:
            scheduler.handle(events.WorkloadUpserted(workload(step["submit"], now)))
        else:
            scheduler.handle(events.WorkloadFinished(step["finish"]))
            admitted.pop(step["finish"], None)

        preempted = settle(scheduler, admitted, STOPS[stop])

        expect = step["expect"]
        assigned |= expect["assigned"]
        assert preempted == expect["preempted"], f"step {now}"
        assert admitted == {name: assigned[name] for name in expect["admitted"]}, f"step {now}"
        assert all(scheduler.why(name).reason for name in expect["pending"]), f"step {now}"
