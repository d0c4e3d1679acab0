"""A copy of part of a cluster, in which a command is tried before anything is sent."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from trainshed.api import documents, patches
from trainshed.api.errors import ApiError, Forbidden
from trainshed.api.kinds import BATCH_JOB, Kind
from trainshed.api.objects import Json, with_metadata
from trainshed.cluster.interface import Change, Key
from trainshed.cluster.store import Store
from trainshed.server.registry import last_applied


class Step(NamedTuple):
    """One write: a creation if there is no `old`, and a deletion if there is no `new`."""

    key: Key
    old: Json | None
    new: Json | None


class Rehearsal(Store):
    """It is never run, so it commits nothing."""

    has_schedulers = True

    def __init__(self) -> None:
        with TemporaryDirectory() as folder:
            super().__init__(Path(folder, "rehearsal.db"))
            self.close()
        self.steps: list[Step] = []
        self.hidden: set[Kind] = set()
        """The kinds that the user may not list."""
        self.partial: set[Kind] = set()
        """Those that they may list in their own namespace alone."""
        self.refused: dict[Key, Forbidden] = {}

    def load(self, kind: Kind, objects: Iterable[Json]) -> None:
        for obj in objects:
            self._cache(Key.of(kind, obj), obj)

    def normalize(self, key: Key) -> None:
        """Spell an object as we would have stored it, so that an edit is compared with its like."""
        if (obj := self.get(key.kind, key.name, key.namespace)) is None:
            return
        # Kubernetes drops empty labels, and counts no generations for some kinds.
        obj = with_metadata(obj, **{"labels": {}, "generation": 1} | obj["metadata"])
        with suppress(ApiError):
            if key.kind is BATCH_JOB:  # The cluster's defaults and the operator's edits are not the user's to undo.
                obj = patches.merge(obj, {"spec": last_applied(obj).get("spec", {})})
            obj |= documents.prepare(key.kind, obj, strict=False)[0]
        self._cache(key, obj)

    def remove(self, kind: Kind, obj: Json, grace: int | None = None) -> None:
        """Finalizers and dependents are the cluster's business."""
        self._forget(kind, obj)

    def _announce(self, change: Change) -> None:
        self.steps.append(Step(Key.of(change.kind, change.obj), change.old, None if change.deleted else change.obj))
        super()._announce(change)
