"""Whether a job could ever start, asked before it is accepted."""

from trainshed.api.kinds import Kind
from trainshed.api.objects import Json, name_of, namespace_of
from trainshed.cluster.interface import Cluster
from trainshed.scheduler import Scheduler
from trainshed.translate import workloads
from trainshed.translate.setup import SETUP_KINDS, Setup
from trainshed.translate.waits import Speaker


class Feasibility:
    """Keeps a scheduler of its own, with queues and nodes but no workloads.

    It compares the cluster with what it last saw and does not subscribe, because inside a transaction, as when one
    `apply` holds a queue and its jobs, listeners have not been told yet.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._scheduler, self._setup = Scheduler(), Setup()
        self._seen: dict[Kind, list[Json]] = {kind: [] for kind in SETUP_KINDS}

    def check(self, workload: Json) -> str | None:
        """Why no quota or node could hold the Workload even if idle, with the fix. It need not be stored."""
        for kind in SETUP_KINDS:
            self._catch_up(kind)
        spec = workloads.unstored_spec(workload, now=0)
        reason = self._scheduler.never_fits(spec)
        return Speaker(spec, self._setup, lambda uid: None, 0).refusal(reason) if reason else None

    def _catch_up(self, kind: Kind) -> None:
        current = self._cluster.all(kind)
        if current == self._seen[kind]:  # Stored objects never change, so this mostly compares addresses.
            return
        before, after = ({(namespace_of(o), name_of(o)): o for o in objects} for objects in (self._seen[kind], current))
        self._seen[kind] = current
        for key in before | after:
            if before.get(key) is not after.get(key):
                for event in self._setup.update(kind, *key, after.get(key)):
                    self._scheduler.handle(event)
