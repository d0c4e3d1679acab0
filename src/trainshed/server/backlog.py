"""The limit on unfinished jobs, which stops a runaway script before it takes all of the server's memory."""

from trainshed.api.errors import Forbidden
from trainshed.api.kinds import JOB_KINDS
from trainshed.api.objects import uid_of
from trainshed.cluster.interface import Change, Cluster
from trainshed.controllers.intake import final_condition

MOST_UNFINISHED = 100_000


class Backlog:
    """It tracks the finished jobs, because listeners hear nothing of a batch's new ones until all are stored."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._finished: set[str] = set()
        for kind in JOB_KINDS:
            cluster.subscribe(kind, self._on_job)

    def check_room(self) -> None:
        if sum(map(self._cluster.count, JOB_KINDS)) - len(self._finished) >= MOST_UNFINISHED:
            raise Forbidden(
                f"this server takes at most {MOST_UNFINISHED:,} unfinished jobs; "
                "wait for some to end, or cancel some of those in `trainshed jobs --active`"
            )

    def _on_job(self, change: Change) -> None:
        if not change.deleted and final_condition(change.obj):
            self._finished.add(uid_of(change.obj))
        else:
            self._finished.discard(uid_of(change.obj))
