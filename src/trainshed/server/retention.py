"""Finished jobs go after a while, with their logs. Checkpoints go only when their owner says so."""

import asyncio
import time
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from trainshed.api import keys
from trainshed.api.errors import Conflict, NotFound
from trainshed.api.kinds import BY_NAME, JOB_KINDS, WORKLOAD
from trainshed.api.objects import Json, labels_of, seconds_of, true_condition
from trainshed.cluster.store import Store
from trainshed.controllers.intake import final_condition
from trainshed.node import trash
from trainshed.node.folders import Folders
from trainshed.server.identity import User
from trainshed.translate import status

LONGEST_PAUSE = 3600.0


class Retention:
    def __init__(self, store: Store, seconds: float) -> None:
        self._store, self._seconds = store, seconds

    async def run(self) -> None:
        while self._seconds:
            cutoff = time.time() - self._seconds
            for job in self._older_than(cutoff):
                ended = (final_condition(job) or {}).get("lastTransitionTime")
                if ended and seconds_of(ended) < cutoff:
                    self._store.remove(BY_NAME[job["kind"]], job)
                await asyncio.sleep(0)
            await asyncio.sleep(min(self._seconds, LONGEST_PAUSE))
        await asyncio.Future()

    def _older_than(self, cutoff: float) -> Iterator[Json]:
        def is_older(job: Json) -> bool:
            return seconds_of(job["metadata"]["creationTimestamp"]) < cutoff

        for kind in JOB_KINDS:
            yield from takewhile(is_older, self._store.shelved(kind))
            yield from filter(is_older, self._store.at_hand(kind))


class Checkpoints:
    """A folder is its Unix owner's, since it outlives the job that would say whose it is."""

    def __init__(self, store: Store, folders: Folders) -> None:
        self._store, self._folders = store, folders

    def of(self, user: User) -> list[Json]:
        top = self._folders.all_checkpoints
        unfinished = {
            self._folders.checkpoints_of(workload)
            for workload in self._store.at_hand(WORKLOAD)
            if keys.JOB_UID in labels_of(workload) and not true_condition(workload, status.FINISHED)
        }
        return [
            {"name": str(folder.relative_to(top)), "path": str(folder), "in_use": folder in unfinished}
            for folder in sorted(top.glob("*/*"))
            if folder.lstat().st_uid == user.uid
        ]

    async def delete(self, user: User, name: str) -> None:
        found = next((row for row in self.of(user) if name in (row["name"], row["path"])), None)
        if found is None:
            raise NotFound(f'you have no checkpoint folder "{name}"; `trainshed checkpoints` lists yours')
        if found["in_use"]:
            raise Conflict(f"the job of {name} has not ended; wait for it, or cancel it first")
        if complaint := await trash.remove(Path(found["path"])):
            raise Conflict(complaint)
