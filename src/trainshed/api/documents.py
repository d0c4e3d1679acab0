"""From what a client submits to what is stored, and back."""

from typing import Any

from trainshed.api import keys, kinds
from trainshed.api.catalogue import model_of, status_model_of
from trainshed.api.errors import Cause, Invalid
from trainshed.api.kinds import Kind
from trainshed.api.mismatches import mismatch, shown
from trainshed.api.model import either, nearest
from trainshed.api.models import v1beta1
from trainshed.api.models.pod import UnknownResource
from trainshed.api.objects import Json, annotations_of
from trainshed.api.shapes import shape_of
from trainshed.api.validation import Findings, validate

_CHECKS = "admission checks are not supported; remove it, and the ClusterQueues' references to it"
_MULTIKUEUE = "MultiKueue is not supported; submit jobs to the cluster that should run them"
_DRA = "dynamic resource allocation (DRA) is not supported; ask for nvidia.com/gpu in the container's limits"
_REFUSED = {
    **dict.fromkeys(("AdmissionCheck", "ProvisioningRequestConfig"), _CHECKS),
    **dict.fromkeys(("MultiKueueCluster", "MultiKueueConfig"), _MULTIKUEUE),
    **dict.fromkeys(("DeviceClass", "ResourceClaim", "ResourceClaimTemplate"), _DRA),
    "Configuration": "Kueue's Configuration is not an object; give the file to trainshed serve --config",
    "JobSet": "a JobSet cannot be submitted by itself; make it the template of a TrainingRuntime, and send a TrainJob",
    "PaddleJob": "PaddleJob is not supported; run Paddle's launcher in a TrainJob",
}


class UnknownFields(Invalid):
    """Some of the causes are fields that the kind does not have."""


def kind_of(doc: Json) -> Kind:
    name = doc.get("kind")
    if not isinstance(name, str) or not name:
        raise _invalid("Document", doc, Cause("kind", 'is required; add a line such as "kind: TrainJob"'))
    if name not in kinds.BY_NAME:
        close = nearest(name, kinds.BY_NAME)
        fix = f'did you mean "{close}"?' if close else f"use {either(sorted(kinds.BY_NAME))}"
        raise _invalid(name, doc, Cause("kind", _REFUSED.get(name, f"{shown(name)} is not a kind here; {fix}")))
    _version_of(kinds.BY_NAME[name], doc)
    return kinds.BY_NAME[name]


def prepare(kind: Kind, doc: Json, old: Json | None = None, *, strict: bool = True) -> tuple[Json, list[str]]:
    """The document as it should be stored, and warnings. A status that has its own URL is not taken from here."""
    doc = {"apiVersion": kind.api_version, "kind": kind.name} | doc
    # Only a Node is created with its status, since it registers itself.
    if kind.has_status and (old or kind is not kinds.NODE):
        doc.pop("status", None)
    metadata = doc.get("metadata")
    if isinstance(metadata, dict):
        unused = () if kind.namespaced else ("namespace",)
        doc["metadata"] = {key: value for key, value in metadata.items() if value != "" and key not in unused}
    version = _version_of(kind, doc)
    if kind is kinds.MPI_JOB and old:
        # The two MPIJobs run differently, so a job stays the one that it was submitted as, whichever URL edits it.
        doc["apiVersion"] = f"{kind.group}/{annotations_of(old).get(keys.MPI_VERSION, kind.versions[0])}"
    found = validate(model_of(kind, version), doc)
    if kind is kinds.WORKLOAD:
        # Its templates are only counted, never run, so they may name whatever a queue keeps count of.
        found.faults = [cause for cause in found.faults if not isinstance(cause, UnknownResource)]
    stored = found.document | {"apiVersion": kind.api_version}
    if found.value is not None and found.value.metadata.name is None:
        found.faults += _unnamed_faults(kind, found.value.metadata.generate_name)
    if old and not found.faults:
        found.faults += model_of(kind).update_faults(stored, old)
        stored |= {"status": old["status"]} if kind.has_status and "status" in old else {}
    _raise_any(kind, doc, found, strict)
    dropped = [f'unknown field "{field}" was dropped;{message.partition(";")[2]}' for field, message in found.unknown]
    return stored, dropped + [str(advice) for advice in found.advice]


def prepare_status(kind: Kind, doc: Json, old: Json, *, strict: bool = True) -> Json:
    """`old` with the document's status. The uid and resourceVersion are the document's, so a stale write conflicts."""
    doc = {"apiVersion": kind.api_version, "kind": kind.name} | doc
    model = status_model_of(kind, _version_of(kind, doc))
    identity = doc.get("metadata")
    if isinstance(identity, dict):
        identity = {key: identity.get(key) for key in ("uid", "resourceVersion")}
    found = validate(model, {"metadata": identity, "status": doc.get("status")})
    given = found.document.get("metadata", {})
    metadata = old["metadata"] | {key: value for key, value in given.items() if value}
    new = old | {"metadata": metadata, "status": found.document.get("status", {})}
    # A stale write is left for the store to refuse, because its client knows to retry a conflict.
    if not found.faults and metadata == old["metadata"]:
        found.faults += model_of(kind).status_faults(new, old)
    _raise_any(kind, old, found, strict)
    return new


def served(kind: Kind, obj: Json, version: str) -> Json:
    if version == kind.versions[0]:
        return obj
    return (v1beta1.served(obj) if version == "v1beta1" else obj) | {"apiVersion": f"{kind.group}/{version}"}


def _version_of(kind: Kind, doc: Json) -> str:
    if doc["kind"] != kind.name:
        raise _invalid(kind.name, doc, Cause("kind", f"must be {kind.name} at this URL, not {shown(doc['kind'])}"))
    given = doc.get("apiVersion")
    if given == kind.api_version:
        return kind.versions[0]
    others = [f"{kind.group}/{version}" for version in kind.versions[1:]]
    if given not in others:
        message = f"must be {either([kind.api_version, *others])}, not {shown(given)}"
        raise _invalid(kind.name, doc, Cause("apiVersion", message))
    return str(given).rpartition("/")[2]


def _unnamed_faults(kind: Kind, prefix: str | None) -> list[Cause]:
    if not prefix:
        return [Cause("metadata.name", "is required; add a name, or a generateName to have one made")]
    problem = mismatch(shape_of(model_of(kind)).fields["metadata"].fields["name"], f"{prefix}xxxxx")
    return [Cause("metadata.generateName", f"gives an invalid name: {problem}")] if problem else []


def _raise_any(kind: Kind, doc: Json, found: Findings[Any], strict: bool) -> None:
    if strict and found.unknown:
        raise _invalid(kind.name, doc, *found.unknown, *found.faults, error=UnknownFields)
    if found.faults:
        raise _invalid(kind.name, doc, *found.faults)


def _invalid(kind: str, doc: Json, *causes: Cause, error: type[Invalid] = Invalid) -> Invalid:
    metadata = doc.get("metadata")
    name = (metadata.get("name") or metadata.get("generateName")) if isinstance(metadata, dict) else None
    return error(kind, str(name or "")[:253], causes)
