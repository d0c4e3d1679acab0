"""Each command as a listing, the embedded server's answer to it, and the writes that follow."""

import asyncio
import logging
import shlex
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import cast

import click
import msgspec
from msgspec.structs import replace

from trainshed.api import keys, kinds, submission
from trainshed.api.errors import ApiError, Forbidden, NotFound, Unavailable
from trainshed.api.kinds import BY_NAME, JOB_KINDS, POD, WORKLOAD, Kind
from trainshed.api.objects import Json, labels_of, name_of, true_condition
from trainshed.cli.client import Disconnected, Refusal
from trainshed.cli.kubernetes import writes
from trainshed.cli.kubernetes.policy import REFERENCES, RUNTIMES, ClusterPolicy, may_not_list
from trainshed.cli.kubernetes.rehearsal import Rehearsal
from trainshed.cli.kubernetes.session import Session, is_name
from trainshed.cli.kubernetes.watch import JobWatch
from trainshed.cli.printing import note, warn
from trainshed.cluster.interface import Key
from trainshed.cluster.kubernetes import credentials
from trainshed.controllers.admission import AdmissionController
from trainshed.controllers.events import Recorder
from trainshed.operator import info
from trainshed.operator.install.deployment import REPORT_PORT
from trainshed.operator.install.documents import NAME
from trainshed.server import pools, usage, views
from trainshed.server.dashboard import passes
from trainshed.server.desk import Batch, Desk, Move, Refused, placed
from trainshed.server.identity import User
from trainshed.server.orders import Verb
from trainshed.server.registry import Registry
from trainshed.translate import explanation, status

_ASK = "an administrator can bind the ClusterRole trainshed-observer to you"
_SCHEDULER_READS = (*REFERENCES, WORKLOAD, POD)
_BESIDE_POOLS = (kinds.RESOURCE_FLAVOR, kinds.CLUSTER_QUEUE, kinds.LOCAL_QUEUE, kinds.WORKLOAD_PRIORITY_CLASS)
_LISTINGS: dict[str, tuple[Callable[[Rehearsal], list[Json]], tuple[Kind, ...]]] = {
    "queues": (views.queues, (kinds.CLUSTER_QUEUE, kinds.LOCAL_QUEUE, WORKLOAD)),
    "pools": (pools.listing, (kinds.RESOURCE_POOL, *_BESIDE_POOLS, kinds.NODE, WORKLOAD)),
    "nodes": (views.nodes, (kinds.NODE, POD)),
    "runtimes": (views.runtimes, RUNTIMES),
}
"""Each view, and what it reads. Without the first kind it has nothing to show."""


class KubernetesClient:
    """Requests run in a loop on another thread, so that watches go on while the command prints."""

    is_local = False

    def __init__(self, kubeconfig: str | None, options: Mapping[str, str], namespace: str | None) -> None:
        logging.basicConfig(format="Warning: %(message)s")
        try:
            identity = credentials.load(kubeconfig, options.get("context"))
        except credentials.CredentialsError as error:
            raise click.ClickException(str(error)) from error
        self.namespace = identity.namespace if namespace is None else namespace
        if not is_name(self.namespace):
            raise click.ClickException(f'{self.namespace!r} is not a namespace: use lower-case letters, digits and "-"')
        given = {**options, **({"namespace": namespace} if namespace else {})}
        self.flags = "".join(f" --{option} {shlex.quote(value)}" for option, value in given.items())
        self._watches: dict[str, JobWatch] = {}
        self._warned: set[str] = set()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._session = self._wait(Session.open(identity, self.namespace))

    def close(self) -> None:
        self._wait(self._session.close())

    def jobs(self, *, everywhere: bool, active: bool = False) -> list[Json]:
        needed = (*JOB_KINDS, WORKLOAD)
        seen = self._wait(self._session.read(needed) if everywhere else self._session.read(here=needed))
        self._require(seen, WORKLOAD)
        self._own_up(seen, "some jobs may be missing")
        # Most Jobs of a cluster have nothing to do with queues.
        for job in seen.all(kinds.BATCH_JOB):
            if keys.QUEUE_NAME not in labels_of(job):
                seen.remove(kinds.BATCH_JOB, job)
        return self._wait(views.jobs(seen, "", time.time(), self._estimates(seen), active=active))

    def _estimates(self, listed: Rehearsal) -> Mapping[str, int | None]:
        """They take the whole cluster to work out, so it is read only if a job waits."""
        if all(status.admission_of(w) or true_condition(w, status.FINISHED) for w in listed.all(WORKLOAD)):
            return {}
        seen = self._wait(self._session.read(_SCHEDULER_READS))
        return {} if _lacking(seen) else self._wait(_desk(seen).estimates())

    def listing(self, what: str) -> list[Json]:
        view, needed = _LISTINGS[what]
        seen = self._wait(self._session.read(needed))
        self._require(seen, needed[0])
        seen.partial.discard(kinds.TRAINING_RUNTIME)  # Those of other namespaces are of no use here.
        self._own_up(seen, "those are left out")
        return view(seen)

    def usage(self, since: float, until: float) -> list[Json]:
        seen = self._wait(self._session.read([WORKLOAD]))
        self._require(seen, WORKLOAD, wholly=True)
        self._warn("on Kubernetes, jobs that have been deleted are not counted")
        return usage.totals(self._wait(usage.spans(seen, since, until, time.time())))

    def sign_in_link(self) -> str:
        path = kinds.SECRET.path(keys.SYSTEM_NAMESPACE, keys.DASHBOARD_KEY)
        key = submission.field(self._wait(self._session.connection.request("GET", path)), "key")
        note(f"First run: kubectl port-forward -n {keys.SYSTEM_NAMESPACE} service/{NAME} {REPORT_PORT}")
        return passes.link(f"https://127.0.0.1:{REPORT_PORT}", self._wait(self._session.user_name()), key, time.time())

    def job(self, name: str, *, after: str | None = None) -> Json:
        return self._wait(self._watch(name).detail(after))

    def why(self, name: str) -> Json:
        detail = self.job(name)
        if detail["state"] != "Queued":
            return detail | {"explanation": None}
        seen, job = self._find(name, _SCHEDULER_READS)
        if lacking := _lacking(seen):
            told = explanation.plain(detail["message"] or "It is waiting.", f"No more can be said: {lacking}; {_ASK}.")
            return detail | {"explanation": msgspec.to_builtins(told)}
        self._own_up_to_pods(seen)
        answer: Json = msgspec.to_builtins(self._wait(_desk(seen).why(job)))
        return answer

    def order(self, verb: str, name: str) -> Json:
        seen, job = self._find(name, here=(WORKLOAD,))
        self._require(seen, WORKLOAD)
        with _refusing():
            _desk(seen).order(_ANYONE, job, cast(Verb, verb))
        try:
            self._wait(writes.perform(self._session, seen.steps))
        except Refusal as refusal:
            if verb == "cancel" or job["kind"] == kinds.BATCH_JOB.name or refusal.status["code"] != Forbidden.code:
                raise
            self._wait(writes.suspend(self._session, job, verb == "hold"))
        return views.job_detail(seen, job, time.time())

    def move(self, name: str, to: dict[str, str | None]) -> list[str]:
        seen, job = self._find(name, REFERENCES, here=(WORKLOAD,))
        self._require(seen, WORKLOAD)
        seen.normalize(Key.of(BY_NAME[job["kind"]], job))
        with _refusing():
            warnings = _desk(seen).move(_ANYONE, views.find_job(seen, self.namespace, name), Move(**to))
        self._wait(writes.perform(self._session, seen.steps))
        return warnings

    def node(self, verb: str, name: str, gpu: str | None) -> None:
        seen = self._wait(self._session.read([kinds.NODE]))
        self._require(seen, kinds.NODE)
        with _refusing():
            _desk(seen).set_node(_ANYONE, name, verb, gpu)
        self._wait(writes.perform(self._session, seen.steps))

    def queue(self, verb: str, name: str, gpus: int | None = None, grants: Json | None = None) -> None:
        if grants:
            raise click.UsageError("on Kubernetes, RBAC and a ClusterQueue's namespaceSelector say who may use a queue")
        needed = (kinds.CLUSTER_QUEUE, kinds.LOCAL_QUEUE, kinds.NAMESPACE, kinds.NODE, kinds.RESOURCE_POOL)
        seen = self._wait(self._session.read((*needed, WORKLOAD) if verb == "delete" else needed))
        self._require(seen, *sorted(seen.hidden | seen.partial, key=kinds.KINDS.index), wholly=True)
        desk = _desk(seen)
        with _refusing():
            if gpus is None:
                desk.delete_queue(_ANYONE, name)
            elif verb == "set":
                desk.set_queue(_ANYONE, name, gpus, {})
            else:
                desk.create_queue(_ANYONE, name, self.namespace, gpus, {})
        self._wait(writes.perform(self._session, seen.steps))

    def apply(self, documents: list[Json], *, dry_run: bool, create_only: bool, in_folder: bool) -> list[Json]:
        batch = Batch(documents, self.namespace, create_only=create_only)
        seen, places = self._read_for(batch, _SCHEDULER_READS if dry_run else REFERENCES)
        if kinds.NAMESPACE in seen.hidden:  # Then the cluster will say whether they exist.
            seen.load(kinds.NAMESPACE, ({"metadata": {"name": key.namespace}} for key in places if key.namespace))
        user, desk, lacking = User(self._wait(self._session.user_name()), -1, True), _desk(seen), _lacking(seen)
        with _refusing():
            previews = desk.apply(user, replace(batch, dry_run=True)) if dry_run and not lacking else None
            results = desk.apply(user, batch)
        self._perform(seen, results, dry_run)
        if not dry_run:
            return results
        if previews and any("preview" in result for result in previews):
            self._own_up_to_pods(seen)
        unknown = explanation.plain(f"The job would be accepted. When it would start is unknown: {lacking}; {_ASK}.")
        answer: list[Json] = msgspec.to_builtins(previews or [result | {"preview": unknown} for result in results])
        return answer

    def delete(self, documents: list[Json]) -> list[Json]:
        batch = Batch(documents, self.namespace)
        seen, _ = self._read_for(batch, ())
        with _refusing():
            results = _desk(seen).delete(_ANYONE, batch)
        self._perform(seen, results, dry_run=False)
        return results

    def log(self, pod: str, container: str, *, follow: bool, tail: int | None = None) -> Iterator[bytes]:
        """Of a pod of the job that was last asked about."""
        chunks = next(reversed(self._watches.values())).log(pod, container, follow=follow, tail=tail)
        try:
            while (chunk := self._wait(anext(chunks, None))) is not None:
                yield chunk
        except CancelledError:  # The command is ending, as after Ctrl-C.
            return
        except Refusal as refusal:
            if not follow or refusal.status["code"] != Unavailable.code:
                raise
            self._warn(f"{refusal.message}; trying again")
            time.sleep(1)
            raise Disconnected from refusal

    def _wait[T](self, work: Awaitable[T]) -> T:
        async def awaited() -> T:
            return await work

        with _refusing():
            return asyncio.run_coroutine_threadsafe(awaited(), self._loop).result()

    def _find(
        self, name: str, everywhere: tuple[Kind, ...] = (), here: tuple[Kind, ...] = ()
    ) -> tuple[Rehearsal, Json]:
        named = [Key(kind, self.namespace, name.rpartition("/")[2]) for kind in JOB_KINDS]
        seen = self._wait(self._session.read(everywhere, here, [*named, info.KEY]))
        with _refusing():
            try:
                return seen, views.find_job(seen, self.namespace, name)
            except NotFound as error:
                raise seen.refused.get(named[0], error) from None

    def _watch(self, name: str) -> JobWatch:
        if name not in self._watches:
            job = self._find(name)[1]
            watch = self._wait(JobWatch.start(self._session.connection, job))
            self._watches[name] = self._watches[f"{job['kind']}/{name_of(job)}"] = watch
        return self._watches[name]

    def _read_for(self, batch: Batch, everywhere: tuple[Kind, ...]) -> tuple[Rehearsal, dict[Key, int]]:
        places = {key: index for index, key, _ in placed(batch)[0]}
        seen = self._wait(self._session.read(everywhere, named=[*places, info.KEY]))
        if faults := {index: seen.refused[key] for key, index in places.items() if key in seen.refused}:
            raise Refusal(Refused(dict(faults)).status())
        for key in places:
            seen.normalize(key)
        return seen, places

    def _perform(self, seen: Rehearsal, results: list[Json], dry_run: bool) -> None:
        positions = {Key(BY_NAME[r["kind"]], r["namespace"], r["name"]): i for i, r in enumerate(results)}
        self._wait(writes.perform(self._session, seen.steps, positions, dry_run=dry_run))

    def _require(self, seen: Rehearsal, *needed: Kind, wholly: bool = False) -> None:
        if missing := [kind for kind in needed if kind in seen.hidden or (wholly and kind in seen.partial)]:
            raise Refusal(Forbidden(f"{may_not_list(missing)}; {_ASK}").status())

    def _own_up(self, seen: Rehearsal, consequence: str) -> None:
        if seen.hidden:
            self._warn(f"{may_not_list(seen.hidden)}, so {consequence}")
        if seen.partial:
            self._warn(f"{may_not_list(seen.partial)} outside the namespace {self.namespace}, so {consequence}")

    def _own_up_to_pods(self, seen: Rehearsal) -> None:
        if POD in seen.hidden | seen.partial:
            self._warn("you may not list every pod, so room that pods outside the queues take may be counted as free")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)


_ANYONE = User("", -1, admin=True)
"""The cluster decides who may do what. A name is needed only to stamp a new job."""


def _desk(seen: Rehearsal) -> Desk:
    admission = AdmissionController(seen, info.configuration(seen), Recorder(seen))
    return Desk(seen, Registry(seen, ClusterPolicy(seen)), admission)


def _lacking(seen: Rehearsal) -> str:
    """What keeps the user from seeing the queues as the scheduler does, if anything."""
    missing = (seen.hidden - {POD}) | (seen.partial & {WORKLOAD, kinds.LOCAL_QUEUE})
    return f"{may_not_list(missing)} across the cluster" if missing else ""


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise Refusal(error.status()) from error
