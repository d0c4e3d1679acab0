"""What the commands ask, each as one transaction: of the embedded store, or of a rehearsal for Kubernetes."""

import copy
import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import takewhile

from msgspec import Struct

from trainshed import jobs
from trainshed.api import documents, keys, pods, submission
from trainshed.api.errors import AlreadyExists, ApiError, BadRequest, Conflict, NotFound
from trainshed.api.kinds import (
    BATCH_JOB,
    BY_NAME,
    CLUSTER_QUEUE,
    JOB_KINDS,
    KINDS,
    LOCAL_QUEUE,
    NODE,
    SECRET,
    WORKLOAD,
)
from trainshed.api.objects import (
    Json,
    labels_of,
    name_of,
    namespace_of,
    true_condition,
    with_annotations,
    with_metadata,
)
from trainshed.cluster.interface import Key
from trainshed.cluster.store import Store
from trainshed.controllers import teams
from trainshed.controllers.admission import AdmissionController
from trainshed.controllers.workloads import find_runtime, new_workload, workload_of
from trainshed.scheduler.specs import WHOLE_NODE
from trainshed.server import orders, views
from trainshed.server.identity import User
from trainshed.server.pools import check_queue
from trainshed.server.registry import Registry, Written, key_of
from trainshed.translate import nodes, pools, status
from trainshed.translate.setup import SETUP_KINDS

MOST_FAULTS = 100
"""A batch is read no further once so many of its documents have been refused."""


class Batch(Struct, forbid_unknown_fields=True):
    documents: list[Json]
    namespace: str = "default"
    """For the documents that name none."""
    submission: dict[str, str] = {}
    """See `trainshed.api.submission`."""
    create_only: bool = False
    dry_run: bool = False


class Move(Struct, forbid_unknown_fields=True):
    """A pool or a queue means what it does to `run`, so naming one drops the other."""

    pool: str | None = None
    queue: str | None = None
    priority: str | None = None


class Refused(ApiError):
    """The faults of a batch at once, by the position of its document."""

    code, reason = 422, "Invalid"

    def __init__(self, faults: dict[int, ApiError]) -> None:
        super().__init__("; ".join(map(str, faults.values())))
        self._faults = faults

    def status(self) -> Json:
        faults = [error.status() | {"document": index} for index, error in sorted(self._faults.items())]
        return super().status() | {"faults": faults}


class Desk:
    def __init__(self, store: Store, registry: Registry, admission: AdmissionController) -> None:
        self._store, self._registry, self._admission = store, registry, admission

    def apply(self, user: User, batch: Batch) -> list[Json]:
        """Store all of the documents, or none. Their order does not matter."""
        results: dict[int, Json] = {}
        previews: dict[int, Json] = {}
        with self._store.transaction(dry_run=batch.dry_run):
            entries, faults = placed(batch)
            for index, key, document in _while_few(faults, entries):
                try:
                    written = self._write(user, key, document, batch)
                except ApiError as error:
                    faults[index] = error
                    continue
                results[index] = _result(Key.of(key.kind, written.obj), written.action, written.warnings)
                if batch.dry_run and key.kind in JOB_KINDS and written.action == "created":
                    runtime = find_runtime(self._store, written.obj)
                    previews[index] = new_workload(self._store, jobs.describe(written.obj, runtime), runtime)
            if faults:
                raise Refused(faults)
            gpus = teams.capacity(self._store, known={})
            for index, key, _ in entries:
                results[index] |= {"cluster_gpus": gpus} if key.kind in JOB_KINDS else {}
            admission = self._admission
            # The scheduler at work never hears of the queues in a dry run.
            if previews and any(key.kind in SETUP_KINDS for _, key, _ in entries):
                with self._store.passing_listeners():
                    admission = admission.afresh()
        for index, workload in previews.items():
            results[index]["preview"] = admission.preview(workload)
        return [results[index] for index in sorted(results)]

    def _write(self, user: User, key: Key, document: Json, batch: Batch) -> Written:
        kind, old = key.kind, self._store.get(key.kind, key.name, key.namespace)
        if batch.create_only:
            written = self._registry.create(user, kind, document)
        else:
            written = self._registry.apply(user, document)
        if kind is CLUSTER_QUEUE and old:
            check_queue(self._store, old, written.obj)
        if kind in JOB_KINDS and written.action == "created" and batch.submission:
            self._store.insert(SECRET, submission.secret(written.obj, batch.submission))
        return written

    def delete(self, user: User, batch: Batch) -> list[Json]:
        results: dict[int, Json] = {}
        with self._store.transaction(dry_run=batch.dry_run):
            entries, faults = placed(batch)
            for index, key, _ in _while_few(faults, reversed(entries)):
                try:
                    self._registry.delete(user, key)
                    results[index] = _result(key, "deleted", [])
                except NotFound:
                    results[index] = _result(key, "not found", [])
                except ApiError as error:
                    faults[index] = error
            if faults:
                raise Refused(faults)
        return [results[index] for index in sorted(results)]

    async def why(self, job: Json) -> Json:
        return await views.why(self._store, job, self._admission.why, time.time())

    async def estimates(self) -> Mapping[str, int | None]:
        return await self._admission.estimates()

    def order(self, user: User, job: Json, verb: orders.Verb) -> None:
        """Whoever may change a job may hold it, though not write its Workload."""
        self._registry.policy.authorize(user, "update", BY_NAME[job["kind"]], job)
        kind, obj, change = orders.edit_for(self._store, job, verb)
        self._store.replace(kind, change(obj))

    def move(self, user: User, job: Json, move: Move) -> list[str]:
        """Returns warnings."""
        self._registry.policy.authorize(user, "update", BY_NAME[job["kind"]], job)
        orders.check_unfinished(self._store, job)
        if status.admission_of(workload_of(self._store, job) or {}):
            raise Conflict(f"a job can be moved only while it waits; stop it with `trainshed hold {name_of(job)}`")
        wanted = {} if move.priority is None else {keys.PRIORITY_CLASS: move.priority}
        labels: dict[str, str | None] = {**labels_of(job), **wanted}
        if (move.pool, move.queue) != (None, None):
            # On Kubernetes, it is by the label of its queue that a Job is known to be ours.
            usual = move.pool if job["kind"] == BATCH_JOB.name else None
            labels |= {keys.POOL: move.pool, keys.QUEUE_NAME: usual if move.queue is None else move.queue}
        moved = with_metadata(job, labels={key: value for key, value in labels.items() if value is not None})
        return self._registry.update(user, BY_NAME[job["kind"]], moved).warnings

    def set_node(self, user: User, name: str, verb: str, gpu: str | None) -> None:
        """Drain, disable or enable a node, or one of its GPUs."""
        if (node := self._store.get(NODE, name)) is None:
            raise NotFound(f'there is no node "{name}"; `trainshed nodes` lists them')
        self._registry.policy.authorize(user, "update", NODE, node)
        target = WHOLE_NODE if gpu is None else pools.device_named(node, gpu)
        if target is None:
            count = len(pods.devices_of(node))
            fix = f"give an index from 0 to {count - 1}, or a UUID" if count else "it lists none, so leave out --gpu"
            raise NotFound(f'node {name} has no GPU "{gpu}"; {fix}')
        closed: dict[str, str] = {what: how for what, how in nodes.out_of_use(node).items() if what != target}
        if verb != "enable":
            closed[target] = "draining" if verb == "drain" else "disabled"
        node = with_annotations(node, {keys.OUT_OF_USE: json.dumps(closed, sort_keys=True)})
        if gpu is None:  # Other schedulers know only of a cordon.
            node = node | {"spec": node.get("spec", {}) | {"unschedulable": verb != "enable"}}
        self._store.replace(NODE, node)

    def create_queue(self, user: User, name: str, namespace: str, gpus: int, grants: dict[str, str]) -> None:
        if self._store.get(CLUSTER_QUEUE, name):
            raise AlreadyExists(f"queue {name} already exists; change it with `trainshed queue set {name} --gpus N`")
        with self._store.transaction():
            self._registry.create(user, CLUSTER_QUEUE, _granting(teams.cluster_queue(name, gpus), grants))
            self._registry.apply(user, teams.local_queue(name, namespace))

    def set_queue(self, user: User, name: str, gpus: int | None, grants: dict[str, str]) -> None:
        queue = copy.deepcopy(self._queue(name))
        if gpus is not None:
            quotas = teams.gpu_quotas(queue)
            if len(quotas) != 1:
                raise BadRequest(f"queue {name} has GPUs of {len(quotas)} flavors; change it with `trainshed apply -f`")
            quotas[0]["nominalQuota"] = str(gpus)
        self._registry.update(user, CLUSTER_QUEUE, _granting(queue, grants))

    def delete_queue(self, user: User, name: str) -> None:
        queue = self._queue(name)
        doors = [Key.of(LOCAL_QUEUE, q) for q in self._store.all(LOCAL_QUEUE) if q["spec"]["clusterQueue"] == name]
        users = [
            workload["metadata"].get("labels", {}).get(keys.JOB_NAME, name_of(workload))
            for workload in self._store.at_hand(WORKLOAD)
            if Key(LOCAL_QUEUE, namespace_of(workload), workload["spec"].get("queueName")) in doors
            and not true_condition(workload, status.FINISHED)
        ]
        if users:
            listed = ", ".join(users[:5]) + (f" and {len(users) - 5} more" if len(users) > 5 else "")
            raise Conflict(f"queue {name} still has jobs ({listed}); wait for them or cancel them first")
        with self._store.transaction():
            for key in (*doors, Key.of(CLUSTER_QUEUE, queue)):
                self._registry.delete(user, key)

    def _queue(self, name: str) -> Json:
        if (queue := self._store.get(CLUSTER_QUEUE, name)) is None:
            raise NotFound(f'there is no queue "{name}"; `trainshed queues` lists them')
        if labels_of(queue).get(keys.POOL) == name:
            raise Conflict(f"queue {name} belongs to the pool {name}; change or delete the ResourcePool instead")
        return queue


def placed(batch: Batch) -> tuple[list[tuple[int, Key, Json]], dict[int, ApiError]]:
    """The documents with their positions and keys, each after those that it may refer to; and the faulty ones."""
    entries, faults, seen = [], dict[int, ApiError](), set[Key]()
    for index, document in _while_few(faults, enumerate(batch.documents)):
        try:
            kind = documents.kind_of(document)
            key = key_of(kind, document, batch.namespace)
            if key.name and key in seen:
                raise BadRequest(f'{kind.name} "{key.name}" is given twice; rename or remove one')
        except ApiError as error:
            faults[index] = error
            continue
        seen.add(key)
        entries.append((index, key, with_metadata(document, namespace=key.namespace) if kind.namespaced else document))
    return sorted(entries, key=lambda entry: KINDS.index(entry[1].kind)), faults


def _while_few[T](faults: Sized, items: Iterable[T]) -> Iterator[T]:
    return takewhile(lambda _: len(faults) < MOST_FAULTS, items)


def _granting(queue: Json, grants: dict[str, str]) -> Json:
    return with_annotations(queue, grants) if grants else queue


def _result(key: Key, action: str, warnings: list[str]) -> Json:
    return {"kind": key.kind.name, "namespace": key.namespace, "name": key.name, "action": action, "warnings": warnings}
