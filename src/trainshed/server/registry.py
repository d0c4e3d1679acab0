"""The one door through which users read and write objects: each write is authorized, checked, admitted and stored."""

import secrets
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import msgspec

from trainshed.api import documents, patches
from trainshed.api.errors import AlreadyExists, ApiError, BadRequest, Cause, Conflict, Invalid, NotFound
from trainshed.api.kinds import NAMESPACE, NODE, Kind
from trainshed.api.objects import Json, annotations_of, is_deleting, with_annotations, with_metadata
from trainshed.cluster.interface import Key
from trainshed.cluster.store import Store, version_of
from trainshed.server.identity import User

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"

_SUFFIX_LETTERS = "bcdfghjklmnpqrstvwxz2456789"  # No vowels, so no words.
_SUFFIX_LENGTH = 5
_LONGEST_NAME = 63


class Policy(Protocol):
    """Who may do what, and the checks that need more than the one document."""

    def authorize(self, user: User, verb: str, kind: Kind, obj: Json | None, subresource: str = "") -> None:
        """Raise Forbidden to refuse.

        The verb is get, list, watch, create, update (for a patch too) or delete, and the subresource is status or log.
        The object is the stored one. It is None for list, watch and create, and when the user only asks "can I?".
        """

    def admit(self, user: User, kind: Kind, new: Json, old: Json | None) -> tuple[Json, list[str]]:
        """The checked document as it is to be stored, and warnings."""

    def admit_delete(self, user: User, kind: Kind, obj: Json) -> None:
        """Raise to keep the object."""

    def visible(self, user: User, kind: Kind, obj: Json) -> Json | None:
        """The object as this user may see it. Where nothing is hidden, return the same one: watches then share it."""


class Written(NamedTuple):
    obj: Json
    warnings: list[str]
    action: Literal["created", "configured", "unchanged"]


class _AboutOneObject(ApiError):
    """Clients tell a missing object from a missing kind by the `details`."""

    complaint: str

    def __init__(self, kind: Kind, name: str) -> None:
        super().__init__(f'{f"{kind.plural}.{kind.group}".rstrip(".")} "{name}" {self.complaint}')
        self._details = {"name": name, "group": kind.group, "kind": kind.plural}

    def status(self) -> Json:
        return super().status() | {"details": self._details}


class Missing(_AboutOneObject, NotFound):
    complaint = "not found"


class Taken(_AboutOneObject, AlreadyExists):
    complaint = "already exists"


class Registry:
    """Documents may be of any served version. What comes back is in the stored version, with nothing hidden."""

    def __init__(self, store: Store, policy: Policy) -> None:
        self.store, self.policy = store, policy

    def get(self, user: User, key: Key, subresource: str = "") -> Json:
        """The object as this user may see it."""
        seen = self.policy.visible(user, key.kind, self._find(user, "get", key, subresource))
        if seen is None:
            raise Missing(key.kind, key.name)
        return seen

    def create(self, user: User, kind: Kind, doc: Json, *, strict: bool = True) -> Written:
        self.policy.authorize(user, "create", kind, None)
        key = key_of(kind, doc)
        if kind.namespaced:
            self._check_namespace(key.namespace)
        key = key._replace(name=key.name or self._generate_name(key, doc))
        if self.store.get(kind, key.name, key.namespace):
            raise Taken(kind, key.name)
        if kind.has_status and kind is not NODE:  # A node registers with its capacity.
            doc = _without(doc, "status")
        with self.store.transaction():
            new, warnings = _prepare(key, doc, None, strict)
            new, notes = self.policy.admit(user, kind, new, None)
            return Written(self.store.insert(kind, new), warnings + notes, "created")

    def update(self, user: User, kind: Kind, doc: Json, *, strict: bool = True) -> Written:
        return self.patch(user, key_of(kind, doc), lambda _: doc, strict=strict)

    def update_status(self, user: User, kind: Kind, doc: Json) -> Written:
        return self.patch(user, key_of(kind, doc), lambda _: doc, status=True)

    def patch(
        self, user: User, key: Key, edit: Callable[[Json], Json], *, status: bool = False, strict: bool = True
    ) -> Written:
        """Write what `edit` makes of the stored object: its status, or all but that."""
        old = self._find(user, "update", key, "status" if status else "")
        doc = edit(old)
        if key_of(key.kind, doc, key.namespace) != key:
            raise BadRequest(f'{key.kind.name} "{key.name}" cannot change its name or namespace; create another')
        # A stale document may well be invalid too, but clients try again only after a conflict.
        _check_identity(key, old, doc["metadata"])
        if status:
            checked = documents.prepare_status(key.kind, doc, old)
            new, warnings = self.store.replace_status(key.kind, _with_managers_of(doc, checked)), list[str]()
        else:
            with self.store.transaction():
                new, warnings = self._replace(user, key, doc, old, strict)
        return Written(new, warnings, "unchanged" if version_of(new) == version_of(old) else "configured")

    def apply(self, user: User, doc: Json, *, strict: bool = True) -> Written:
        """As `kubectl apply`: set what the document has, and remove what it had last time and has no more."""
        kind = documents.kind_of(doc)
        key = key_of(kind, doc)
        doc = _at(key, _without_managers(doc))
        if key.name and isinstance(annotations_of(doc), dict):
            doc = with_last_applied(doc, doc)
        if not self.store.get(kind, key.name, key.namespace):
            return self.create(user, kind, doc, strict=strict)

        def edit(old: Json) -> Json:
            live = documents.served(kind, old, doc["apiVersion"].rpartition("/")[2])
            merged: Json = patches.merge(live, _with_removals(doc, last_applied(old)))
            return merged

        return self.patch(user, key, edit, strict=strict)

    def delete(self, user: User, key: Key, *, grace: int | None = None, preconditions: Json | None = None) -> Json:
        """Delete an object and what it owns. Returns it, with a `deletionTimestamp` if it lingers for now."""
        obj = self._find(user, "delete", key)
        _check_identity(key, obj, preconditions or {})
        with self.store.transaction():
            self.policy.admit_delete(user, key.kind, obj)
            self.store.remove(key.kind, obj, grace)
        return self.store.get(key.kind, key.name, key.namespace) or obj

    def _find(self, user: User, verb: str, key: Key, subresource: str = "") -> Json:
        obj = self.store.get(key.kind, key.name, key.namespace)
        if obj is None:
            raise Missing(key.kind, key.name)
        self.policy.authorize(user, verb, key.kind, obj, subresource)
        return obj

    def _replace(self, user: User, key: Key, doc: Json, old: Json, strict: bool) -> tuple[Json, list[str]]:
        new, warnings = _prepare(key, _without(doc, "status") if key.kind.has_status else doc, old, strict)
        with self.store.transaction(dry_run=True):
            if version_of(self.store.replace(key.kind, new)) == version_of(old):
                return old, warnings
        new, notes = self.policy.admit(user, key.kind, new, old)
        return self.store.replace(key.kind, new), warnings + notes

    def _check_namespace(self, name: str) -> None:
        namespace = self.store.get(NAMESPACE, name)
        if namespace is None:
            raise Missing(NAMESPACE, name)
        if is_deleting(namespace):
            raise Conflict(f'nothing can be created in the namespace "{name}", because it is being deleted')

    def _generate_name(self, key: Key, doc: Json) -> str:
        prefix = doc["metadata"].get("generateName")
        if not prefix:
            raise Invalid(key.kind.name, "", [Cause("metadata.name", "is required, unless there is a generateName")])
        while True:
            suffix = "".join(secrets.choice(_SUFFIX_LETTERS) for _ in range(_SUFFIX_LENGTH))
            name: str = prefix[: _LONGEST_NAME - _SUFFIX_LENGTH] + suffix
            if not self.store.get(key.kind, name, key.namespace):
                return name


def key_of(kind: Kind, doc: Json, namespace: str = "default") -> Key:
    """Where a document that has not been checked yet belongs. The name is empty if it has none."""
    metadata = doc.get("metadata")
    if not isinstance(metadata, dict):
        raise Invalid(kind.name, "", [Cause("metadata", "must be a mapping that holds the object's name")])
    for field in ("name", "generateName", "namespace"):
        if not isinstance(metadata.get(field), str | None):
            raise Invalid(kind.name, "", [Cause(f"metadata.{field}", "must be a string; put it in quotes")])
    return Key(kind, (metadata.get("namespace") or namespace) if kind.namespaced else "", metadata.get("name") or "")


def last_applied(obj: Json) -> Json:
    try:
        return msgspec.json.decode(annotations_of(obj).get(LAST_APPLIED) or "{}", type=Json)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadRequest(f"the object's annotation {LAST_APPLIED} is damaged ({error}); remove it") from error


def with_last_applied(obj: Json, doc: Json) -> Json:
    """Note the document in kubectl's own form, so that it and we can take turns and see no change."""
    applied = with_metadata(doc, annotations=_without(dict(annotations_of(doc)), LAST_APPLIED))
    return with_annotations(obj, {LAST_APPLIED: msgspec.json.encode(applied, order="sorted").decode() + "\n"})


def _with_removals(doc: Json, previous: Json) -> Json:
    """The document as a merge patch that also removes whatever only the previous one had."""
    patch = dict(doc)
    for field, was in previous.items():
        now = doc.get(field)
        if isinstance(was, dict) and isinstance(now, dict):
            patch[field] = _with_removals(now, was)
        elif isinstance(was, dict) and field in ("labels", "annotations") and now is None:
            patch[field] = dict.fromkeys(was)  # Others put theirs in the same mapping.
        else:
            patch[field] = now
    return patch


def _check_identity(key: Key, obj: Json, expected: Json) -> None:
    for field in ("uid", "resourceVersion"):
        if expected.get(field) not in (None, "", obj["metadata"][field]):
            raise Conflict(
                f'{key.kind.name} "{key.name}" has been modified: its {field} is "{obj["metadata"][field]}", '
                f'not "{expected[field]}". Read it again, and apply your changes to the latest version'
            )


def _prepare(key: Key, doc: Json, old: Json | None, strict: bool) -> tuple[Json, list[str]]:
    new, warnings = documents.prepare(key.kind, _at(key, _without_managers(doc)), old, strict=strict)
    return _with_managers_of(doc, new), warnings


def _at(key: Key, doc: Json) -> Json:
    place = {field: value for field, value in (("name", key.name), ("namespace", key.namespace)) if value}
    return doc | {"metadata": _without(doc["metadata"], "namespace") | place}


def _without_managers(doc: Json) -> Json:
    """`managedFields` is the server's own bookkeeping, and goes around the checks."""
    return doc | {"metadata": _without(doc["metadata"], "managedFields")}


def _with_managers_of(doc: Json, checked: Json) -> Json:
    managers = doc["metadata"].get("managedFields")
    return with_metadata(checked, managedFields=managers) if managers else checked


def _without(mapping: Json, field: str) -> Json:
    return {key: value for key, value in mapping.items() if key != field}
