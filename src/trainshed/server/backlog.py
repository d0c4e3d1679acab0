"""The limit on unfinished jobs, which stops a runaway script before it takes all of the server's memory."""

from trainshed.api.errors import Forbidden
from trainshed.api.kinds import JOB_KINDS
from trainshed.cluster.interface import Change
from trainshed.cluster.store import Store
from trainshed.controllers.intake import final_condition

MOST_UNFINISHED = 100_000


class Backlog:
    """It counts the finished jobs, because listeners hear nothing of a batch's new ones until all are stored."""

    def __init__(self, store: Store) -> None:
        self._census = store.census
        self._finished = sum(store.census[kind] - len(store.at_hand(kind)) for kind in JOB_KINDS)
        for kind in JOB_KINDS:
            store.subscribe(kind, self._on_job)

    def check_room(self) -> None:
        if sum(self._census[kind] for kind in JOB_KINDS) - self._finished >= MOST_UNFINISHED:
            raise Forbidden(
                f"this server takes at most {MOST_UNFINISHED:,} unfinished jobs; "
                "wait for some to end, or cancel some of those in `trainshed jobs --active`"
            )

    def _on_job(self, change: Change) -> None:
        self._finished += not change.deleted and bool(final_condition(change.obj))
        self._finished -= bool(final_condition(change.old or {}))
