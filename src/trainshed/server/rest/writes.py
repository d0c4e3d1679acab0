"""Requests that create or change an object. Nothing here awaits, so each one sees and writes a single version."""

from collections.abc import Callable
from typing import Any

import msgspec

from trainshed.api import documents
from trainshed.api.errors import BadRequest, Conflict
from trainshed.api.objects import Json, with_metadata
from trainshed.server.registry import Registry, Written, key_of
from trainshed.server.rest import bodies, managers, sdk
from trainshed.server.rest.calls import Call
from trainshed.server.rest.patching import PATCHERS
from trainshed.server.rest.replies import UnsupportedMediaType


def create(registry: Registry, call: Call, body: Any) -> Written:
    doc = with_metadata(_addressed(call, body), managedFields=None)
    return registry.create(call.user, call.kind, doc, strict=call.validation == "Strict")


def update(registry: Registry, call: Call, body: Any) -> Written:
    doc = _addressed(call, body)
    return _edit(registry, call, lambda live: _updated(call, live, doc))


def patch(registry: Registry, call: Call, body: Any) -> Written:
    if call.request.content_type == bodies.APPLY_PATCH:
        return _apply(registry, call, _addressed(call, body))
    patcher = PATCHERS.get(call.request.content_type)
    if patcher is None:
        raise UnsupportedMediaType(
            f"a patch's Content-Type must be one of: {', '.join(PATCHERS)}, {bodies.APPLY_PATCH}"
        )
    return _edit(registry, call, lambda live: _updated(call, live, _addressed(call, patcher(live, body))))


def _apply(registry: Registry, call: Call, applied: Json) -> Written:
    if not call.option("fieldManager"):
        raise BadRequest("server-side apply needs the option fieldManager: a name for whoever applies")
    if applied["metadata"].get("managedFields"):
        raise BadRequest("metadata.managedFields is the server's to write; leave it out of what you apply")
    if call.subresource or registry.store.get(call.kind, call.name, call.namespace):
        return _edit(registry, call, lambda live: managers.apply(call, live, _meant(call, live, applied)))
    if applied["metadata"].get("uid"):
        raise Conflict(f'the {call.kind.name} "{call.name}" with that uid is gone; leave the uid out to create another')
    return registry.create(call.user, call.kind, managers.apply(call, {}, applied), strict=call.validation == "Strict")


def _updated(call: Call, live: Json, doc: Json) -> Json:
    return managers.update(call, live, _meant(call, live, doc))


def _meant(call: Call, live: Json, doc: Json) -> Json:
    return sdk.without_additions(call.kind, doc, live) if call.may_be_sdk else doc


def _edit(registry: Registry, call: Call, change: Callable[[Json], Json]) -> Written:
    def edit(old: Json) -> Json:
        doc = change(documents.served(call.kind, old, call.version))
        bodies.check_size(len(msgspec.json.encode(doc)))
        return doc

    return registry.patch(call.user, call.key, edit, status=bool(call.subresource), strict=call.validation == "Strict")


def _addressed(call: Call, body: Any) -> Json:
    """The document, with what the URL says of it filled in. The two must agree."""
    if not isinstance(body, dict):
        raise BadRequest(f"a {call.kind.name} must be a mapping, with apiVersion, kind and metadata")
    key = key_of(call.kind, body, call.namespace)
    for field, given, expected in (
        ("apiVersion", body.get("apiVersion"), call.api_version),
        ("kind", body.get("kind"), call.kind.name),
        ("metadata.namespace", key.namespace, call.namespace),
        ("metadata.name", key.name, call.name),
    ):
        if given and expected and given != expected:
            raise BadRequest(f'{field} is "{given}" in the document, but "{expected}" in the URL; make them agree')
    place = {field: value for field, value in (("namespace", call.namespace), ("name", call.name)) if value}
    return with_metadata(body, **place) | {"apiVersion": call.api_version, "kind": call.kind.name}
