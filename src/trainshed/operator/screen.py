"""With no webhook, an object is checked after it is stored. The controllers see it only as it comes out of here.

That is with its defaults filled in or, after a faulty edit, as it last was. A faulty object with no such past is
passed on as it is, and whoever uses it has to ask `unusable`.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from trainshed import jobs
from trainshed.api import documents, keys, kinds, references
from trainshed.api.errors import Cause, Invalid
from trainshed.api.kinds import Kind
from trainshed.api.objects import Json, annotations_of, labels_of, name_of, uid_of, with_annotations
from trainshed.cluster.interface import Change
from trainshed.cluster.kubernetes.cluster import KubernetesCluster, Scope
from trainshed.cluster.kubernetes.connection import Connection
from trainshed.translate.setup import QUOTA_KINDS, UNREADABLE, describe_fault

GANG_KINDS = tuple(kind for kind in kinds.JOB_KINDS if kind is not kinds.BATCH_JOB)
"""The jobs whose pods we make."""
RUNTIME_KINDS = (kinds.CLUSTER_TRAINING_RUNTIME, kinds.TRAINING_RUNTIME)
SCREENED_KINDS = (*QUOTA_KINDS, kinds.RESOURCE_POOL, kinds.WORKLOAD_PRIORITY_CLASS, *RUNTIME_KINDS, *GANG_KINDS)

_WRITTEN_METADATA = ("generation", "labels", "annotations")


@dataclass
class Finding:
    stored: Json
    """The object as the server has it."""
    sound: Json | None = None
    """Its last version without a fault, with defaults."""
    fault: Invalid | None = None
    warnings: Iterable[str] = ()


class ScreenedCluster(KubernetesCluster):
    def __init__(self, connection: Connection, scopes: Iterable[Kind | Scope]) -> None:
        super().__init__(connection, scopes)
        self.findings: dict[str, Finding] = {}
        """By uid."""
        for kind in SCREENED_KINDS:
            self.subscribe(kind, self._on_change)

    def unusable(self, obj: Json) -> Invalid | None:
        finding = self.findings[uid_of(obj)]
        return None if finding.sound else finding.fault

    async def update(self, kind: Kind, obj: Json) -> Json:
        """Only the edit is written, and not what the screen changed: that would undo the owner's faulty edit."""
        finding, shown = (
            self.findings.get(uid_of(obj)),
            self.get(kind, name_of(obj), obj["metadata"].get("namespace", "")),
        )
        if finding and shown:
            metadata = _rebased(obj["metadata"], shown["metadata"], finding.stored["metadata"])
            obj = _rebased(obj, shown, finding.stored) | {"metadata": metadata}
        return await super().update(kind, obj)

    def _show(self, kind: Kind, obj: Json, old: Json | None) -> None:
        if kind not in SCREENED_KINDS:
            super()._show(kind, obj, old)
            return
        finding = self.findings.setdefault(uid_of(obj), Finding(obj))
        edited = old is None or _written(obj) != _written(finding.stored)
        finding.stored = obj
        if edited or finding.fault:
            self._check(kind, finding, old)
        super()._show(kind, _view(finding), old)

    def _check(self, kind: Kind, finding: Finding, old: Json | None) -> None:
        try:
            prepared, warnings = documents.prepare(kind, finding.stored, finding.sound and old, strict=False)
            if kind in RUNTIME_KINDS:
                jobs.check_runtime(prepared)
            elif kind is kinds.COHORT:
                references.check_cohort_tree(prepared, lambda name: self.get(kinds.COHORT, name))
        except Invalid as error:
            finding.fault = error
        except UNREADABLE as error:  # It would otherwise end the watch of its whole kind.
            finding.fault = Invalid(kind.name, name_of(finding.stored), [Cause("", describe_fault(error))])
        else:
            finding.sound, finding.fault, finding.warnings = prepared, None, warnings

    def _on_change(self, change: Change) -> None:
        if change.deleted:
            del self.findings[uid_of(change.obj)]

    def recheck(self, kind: Kind) -> None:
        """Look again at the faulty objects of a kind, since what they clashed with may have changed."""
        for obj in self.all(kind):
            finding = self.findings[uid_of(obj)]
            if finding.fault:
                self._check(kind, finding, obj)
                if not finding.fault:
                    super()._show(kind, _view(finding), obj)


def _written(obj: Json) -> list[object]:
    """What changes with every edit by a user, and with no change of status."""
    return [obj["metadata"].get(key) for key in _WRITTEN_METADATA]


def _view(finding: Finding) -> Json:
    stored, sound = finding.stored, finding.sound
    if sound is None:
        return stored
    written = {"labels": labels_of(sound), "annotations": annotations_of(sound)}
    metadata = stored["metadata"] | written | {"generation": sound["metadata"].get("generation", 1)}
    view = sound | {"metadata": metadata, "status": stored.get("status", {})}
    # No faulty edit may keep a job from being cancelled.
    return with_annotations(view, {key: value for key, value in annotations_of(stored).items() if key == keys.CANCEL})


def _rebased(edited: Json, shown: Json, stored: Json) -> Json:
    return stored | {key: value for key, value in edited.items() if value != shown.get(key)}
