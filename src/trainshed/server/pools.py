"""Pools as the commands meet them: the listing, and the checks on a pool that is applied."""

from collections import Counter

from trainshed.api import keys, quantity
from trainshed.api.errors import Cause, Invalid
from trainshed.api.kinds import CLUSTER_QUEUE, NODE, RESOURCE_POOL, WORKLOAD
from trainshed.api.objects import Json, annotations_of, dig, labels_of, name_of, true_condition
from trainshed.cluster.interface import Cluster
from trainshed.controllers import teams
from trainshed.controllers.pools import ADMINISTRATORS_FIELD, conflicts, pools_of, trouble
from trainshed.node import support
from trainshed.translate import pools, status


def listing(cluster: Cluster) -> list[Json]:
    """A job counts as running in the pool whose machines it has, and as waiting in the one that it was sent to."""
    known = pools_of(cluster)
    used, running, waiting = Counter[str](), Counter[str](), Counter[str]()
    for workload in cluster.at_hand(WORKLOAD):
        if true_condition(workload, status.FINISHED):
            continue
        granted = dig(workload, "status", "admission", "podSetAssignments", default=())
        running.update({flavor for entry in granted for flavor in entry.get("flavors", {}).values()})
        waiting[annotations_of(workload).get(keys.POOL, "")] += not granted
        for entry in granted:
            gpus = quantity.parse(dig(entry, "resourceUsage", keys.GPU, default=0), keys.GPU)
            used[dig(entry, "flavors", keys.GPU, default="")] += gpus
    rows = []
    for name, held in pools.holdings(known, cluster.all(NODE)).items():
        pool, fields = known[name], known[name]["spec"]
        failure = dig(pool, "status", "provisioner", "failure", "error")
        faults = (trouble(cluster, known, name, len(held)), failure and f"launches are failing: {failure}")
        rows.append(
            {
                "name": name,
                "description": fields.get("description", ""),
                "policy": fields["scheduler"]["type"],
                "preemption": fields["scheduler"].get("preemption", fields["scheduler"]["type"] == "FairShare"),
                "fit": fields["placement"]["fittingPolicy"],
                "nodes": len(held),
                "max_nodes": dig(fields, "provisioner", "maxInstances"),
                "machines": dig(pool, "status", "provisioner", "counts", default={}),
                "gpus": pools.gpus_in(held),
                "used_gpus": used[name],
                "running": running[name],
                "waiting": waiting[name],
                "default_for": fields.get("defaultFor", []),
                "namespaces": fields.get("namespaces"),
                "borrows_from": pools.borrows_from(known, name),
                "message": "; ".join(filter(None, faults)),
            }
        )
    return rows


def check(cluster: Cluster, pool: Json) -> None:
    """Raises Invalid if the pool clashes with other objects, or takes GPUs that team queues are guaranteed."""
    name, before = name_of(pool), pools_of(cluster)
    after = pools.readable({**before, name: pool}.values())
    causes = list(conflicts(cluster, after, name))
    promised = {queue: gpus for queue, gpus in sorted(teams.guarantees(cluster).items()) if gpus}
    if (left := teams.capacity(cluster, after)) < min(sum(promised.values()), teams.capacity(cluster, before)):
        held = ", ".join(f"{queue} has {gpus}" for queue, gpus in promised.items())
        message = f"leaves {left} GPUs outside pools, too few for the queues' guarantees ({held})"
        fix = "lower them first with `trainshed queue set`"
        causes.append(Cause("spec.gpus" if "gpus" in pool["spec"] else "spec.nodeSelector", f"{message}; {fix}"))
    if causes:
        raise Invalid(RESOURCE_POOL.name, name, causes)


def check_queue(cluster: Cluster, old: Json, new: Json) -> None:
    """Raises Invalid if the edit is to what a pool decides, which the pool would undo a moment later."""
    name = name_of(new)
    before, after = (queue["spec"] | {ADMINISTRATORS_FIELD: None} for queue in (old, new))
    if before != after and name in pools_of(cluster) and (keys.POOL in labels_of(old) or name == teams.DEFAULT_QUEUE):
        fix = "change the ResourcePool instead, or delete it first"
        raise Invalid(CLUSTER_QUEUE.name, name, [Cause("spec", f"this queue belongs to the pool {name}; {fix}")])


def embedded_notes(pool: Json) -> list[str]:
    """What the pool says that only Kubernetes can honour."""
    fields = pool["spec"]
    unused = [field for field in ("provisioner", "gangScheduler") if field in fields]
    notes = [f"spec.{field} has no effect here: this server runs jobs on its own machine" for field in unused]
    if "provisioner" in unused:
        notes.append(f"pool {name_of(pool)} gets no machine here; to run its jobs, remove spec.provisioner")
    return notes + support.notes({"spec": {"taskDefaults": fields.get("taskDefaults", {})}})
