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


class _Kept(NamedTuple):
    """What is left of one user's deleted jobs in one hour. It reads as if spread evenly between its ends."""

    gpu_seconds: float
    start: float
    end: float

    def joined(self, other: _Kept) -> _Kept:
        return _Kept(self.gpu_seconds + other.gpu_seconds, min(self.start, other.start), max(self.end, other.end))


class Span(NamedTuple):
    queue: str
    user: str
    start: float
    end: float
    gpus: float

    @property
    def gpu_seconds(self) -> float:
        return self.gpus * (self.end - self.start)

    def cut(self, since: float, until: float) -> Span:
        return self._replace(start=max(self.start, since), end=min(self.end, until))

    def split(self, origin: float, step: float) -> Iterator[tuple[int, float]]:
        """For each step from the origin that it touches, the step's number and the seconds in it."""
        for n in range(int((self.start - origin) // step), int((self.end - origin) // step) + 1):
            if (seconds := min(self.end, origin + (n + 1) * step) - max(self.start, origin + n * step)) > 0:
                yield n, seconds


async def spans(cluster: Cluster, since: float, until: float, now: float) -> list[Span]:
    """What was held in a period, cut to it."""
    # The archive is read first, so that a job that is deleted meanwhile is not counted twice.
    days = (day for day in cluster.all(CONFIG_MAP, submission.PROFILES) if name_of(day).startswith(_PREFIX))
    found = [span for day in days for span in _archived(day)]
    found += [span async for workload in cluster.browse(WORKLOAD) for span in _spans_of(workload, now)]
    cut = (span.cut(since, until) for span in found)
    return [span for span in cut if span.end > span.start]


def totals(held: list[Span]) -> list[Json]:
    seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
    for span in held:
        seconds[span.queue, span.user] += span.gpu_seconds
    return [{"queue": q, "user": u, "gpu_hours": round(total / HOUR, 6)} for (q, u), total in sorted(seconds.items())]


def _spans_of(workload: Json, now: float) -> list[Span]:
    if keys.RECORD in annotations_of(workload):
        with suppress(msgspec.DecodeError):
            attempts, owner = record_of(workload).attempts, owner_of(workload)
            return [Span(a.queue, owner, a.started, a.ended or now, a.gpus) for a in attempts if a.gpus]
    return []


def _archived(day: Json) -> Iterator[Span]:
    for hour in day["data"]:
        for queue, users in _kept_in(day, hour).items():
            for user, (gpu_seconds, start, end) in users.items():
                yield Span(queue, user, start, end, gpu_seconds / (end - start))


def _kept_in(day: Json, hour: str) -> dict[str, dict[str, _Kept]]:
    """By queue and then by user. A bare number is from a store that kept no ends, and stands for the whole hour."""
    start = seconds_of(f"{name_of(day).removeprefix(_PREFIX)}T{hour}:00:00Z")
    stored = msgspec.json.decode(day["data"].get(hour, "{}"), type=dict[str, dict[str, _Kept | float]])
    return {
        queue: {user: _Kept(k, start, start + HOUR) if isinstance(k, float) else k for user, k in users.items()}
        for queue, users in stored.items()
    }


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
        hours: defaultdict[int, list[Span]] = defaultdict(list)
        for span in (span for workload in deleted for span in _spans_of(workload, now=0)):
            for hour, _ in span.split(0, HOUR):
                hours[hour].append(span.cut(hour * HOUR, (hour + 1) * HOUR))
        for hour, parts in hours.items():
            self._add(timestamp(hour * HOUR), parts)

    def _add(self, stamp: str, parts: list[Span]) -> None:
        name, hour = _PREFIX + stamp[:10], stamp[11:13]
        new = {"metadata": {"name": name, "namespace": submission.PROFILES}, "data": {}}
        day = self._store.get(CONFIG_MAP, name, submission.PROFILES) or self._store.insert(CONFIG_MAP, new)
        held = _kept_in(day, hour)
        for span in parts:
            users, kept = held.setdefault(span.queue, {}), _Kept(span.gpu_seconds, span.start, span.end)
            users[span.user] = kept.joined(users[span.user]) if span.user in users else kept
        self._store.replace(CONFIG_MAP, day | {"data": day["data"] | {hour: msgspec.json.encode(held).decode()}})
