"""GPU-hours, by queue and user. A deleted job's hours are kept, by the hour, in a ConfigMap for each day."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from trainshed.api import keys, submission
from trainshed.api.kinds import CONFIG_MAP, WORKLOAD
from trainshed.api.objects import Json, annotations_of, name_of, owner_of, seconds_of, timestamp
from trainshed.api.record import record_of
from trainshed.cluster.interface import Change, Cluster
from trainshed.cluster.store import Store

HOUR = 3600

_PREFIX = "usage-"
_Hour = dict[str, dict[str, float]]
"""GPU-seconds, by queue and then by user."""


class Span(NamedTuple):
    queue: str
    user: str
    start: float
    end: float
    gpus: float

    def split(self, origin: float, step: float) -> Iterator[tuple[int, float]]:
        """For each step from the origin that it touches, the step's number and the seconds in it."""
        for n in range(int((self.start - origin) // step), int((self.end - origin) // step) + 1):
            if (seconds := min(self.end, origin + (n + 1) * step) - max(self.start, origin + n * step)) > 0:
                yield n, seconds


async def spans(cluster: Cluster, since: float, until: float, now: float) -> list[Span]:
    """What was held in a period, cut to it."""
    # The archive is read first, so that a job that is deleted meanwhile is not counted twice.
    days = (day for day in cluster.all(CONFIG_MAP, submission.PROFILES) if name_of(day).startswith(_PREFIX))
    found = [span for day in days for span in _archived(day, now)]
    found += [span async for workload in cluster.browse(WORKLOAD) for span in _spans_of(workload, now)]
    cut = (span._replace(start=max(span.start, since), end=min(span.end, until)) for span in found)
    return [span for span in cut if span.end > span.start]


def totals(held: list[Span]) -> list[Json]:
    seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
    for span in held:
        seconds[span.queue, span.user] += span.gpus * (span.end - span.start)
    return [{"queue": q, "user": u, "gpu_hours": round(total / HOUR, 6)} for (q, u), total in sorted(seconds.items())]


def _spans_of(workload: Json, now: float) -> list[Span]:
    if keys.RECORD in annotations_of(workload):
        with suppress(msgspec.DecodeError):
            attempts, owner = record_of(workload).attempts, owner_of(workload)
            return [Span(a.queue, owner, a.started, a.ended or now, a.gpus) for a in attempts if a.gpus]
    return []


def _archived(day: Json, now: float) -> Iterator[Span]:
    for hour, text in day["data"].items():
        start = seconds_of(f"{name_of(day).removeprefix(_PREFIX)}T{hour}:00:00Z")
        end = min(start + HOUR, max(now, start + 1))
        for queue, users in msgspec.json.decode(text, type=_Hour).items():
            yield from (Span(queue, user, start, end, seconds / (end - start)) for user, seconds in users.items())


class Archive:
    """Keeps a Workload's hours in the very commit that deletes it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._deleted: list[Json] = []
        store.subscribe(WORKLOAD, self._on_workload)
        store.before_commit.append(self._keep)

    def _on_workload(self, change: Change) -> None:
        if change.deleted:
            self._deleted.append(change.obj)

    def _keep(self) -> None:
        deleted, self._deleted = self._deleted, []
        hours: defaultdict[int, list[tuple[Span, float]]] = defaultdict(list)
        for span in (span for workload in deleted for span in _spans_of(workload, now=0)):
            for hour, seconds in span.split(0, HOUR):
                hours[hour].append((span, seconds))
        for hour, parts in hours.items():
            self._add(timestamp(hour * HOUR), parts)

    def _add(self, stamp: str, parts: list[tuple[Span, float]]) -> None:
        name, hour = _PREFIX + stamp[:10], stamp[11:13]
        new = {"metadata": {"name": name, "namespace": submission.PROFILES}, "data": {}}
        day = self._store.get(CONFIG_MAP, name, submission.PROFILES) or self._store.insert(CONFIG_MAP, new)
        held = msgspec.json.decode(day["data"].get(hour, "{}"), type=_Hour)
        for span, seconds in parts:
            users = held.setdefault(span.queue, {})
            users[span.user] = users.get(span.user, 0) + span.gpus * seconds
        self._store.replace(CONFIG_MAP, day | {"data": day["data"] | {hour: msgspec.json.encode(held).decode()}})
