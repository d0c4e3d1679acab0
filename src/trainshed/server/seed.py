"""The objects that a server comes with."""

import time

from trainshed import jobs
from trainshed.api import documents, keys
from trainshed.api.kinds import COHORT, NODE
from trainshed.api.objects import Json, name_of, namespace_of, with_annotations
from trainshed.cluster.store import Store
from trainshed.controllers import teams
from trainshed.node.machine import Machine
from trainshed.server.access import SYSTEM_NAMESPACES

BUILT_IN_NAMESPACES = ("default", *SYSTEM_NAMESPACES)

# The Kubeflow SDK warns at length unless it finds which release of Trainer it is talking to.
_TRAINER_RELEASE = {
    "apiVersion": "v1",
    "kind": "ConfigMap",
    "metadata": {"name": "kubeflow-trainer-public", "namespace": "kubeflow-system"},
    "data": {"kubeflow_trainer_version": "v2.3.0"},
}


def seed(store: Store, machine: Machine, owner: str) -> None:
    """Add what is missing. The default queue comes only with a new store: an administrator may want none."""
    wanted: list[Json] = [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": n}} for n in BUILT_IN_NAMESPACES
    ]
    wanted += [_TRAINER_RELEASE, *teams.priorities(), *teams.foundation(), *jobs.builtin_runtimes()]
    if store.version == 0:
        wanted += [teams.cluster_queue(teams.DEFAULT_QUEUE, 0), teams.local_queue(teams.DEFAULT_QUEUE, "default")]
    for document in wanted:
        kind = documents.kind_of(document)
        if not store.get(kind, name_of(document), namespace_of(document)):
            store.insert(kind, with_annotations(documents.prepare(kind, document)[0], {keys.OWNER: owner}))

    old = next(iter(store.all(NODE)), None)
    node = with_annotations(machine.node(old, time.time()), {keys.OWNER: owner})
    if old:
        store.replace_status(NODE, store.replace(NODE, node) | {"status": node["status"]})
    else:
        store.insert(NODE, node)
    if cohort := store.get(COHORT, keys.SHARED):
        store.replace(COHORT, teams.balanced(store, cohort))
