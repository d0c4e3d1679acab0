"""`kubectl auth whoami` and `kubectl auth can-i`."""

import msgspec
from aiohttp import web

from trainshed.api.errors import BadRequest, Forbidden
from trainshed.api.kinds import KINDS, Kind
from trainshed.api.objects import Json
from trainshed.server.identity import USER, User
from trainshed.server.registry import Registry
from trainshed.server.rest import bodies
from trainshed.server.rest.replies import reply

_WHO_AM_I = Kind("SelfSubjectReview", "selfsubjectreviews", "authentication.k8s.io", namespaced=False)
_CAN_I = Kind("SelfSubjectAccessReview", "selfsubjectaccessreviews", "authorization.k8s.io", namespaced=False)
REVIEWS = (_WHO_AM_I, _CAN_I)

_SAME_VERB = {"patch": "update", "deletecollection": "delete"}


class _Action(msgspec.Struct, omit_defaults=True):
    verb: str = ""
    group: str = ""
    resource: str = ""
    subresource: str = ""
    namespace: str = ""
    name: str = ""


class _Question(msgspec.Struct, rename="camel"):
    resource_attributes: _Action


class _AccessReview(msgspec.Struct):
    spec: _Question


def routes(registry: Registry) -> list[web.RouteDef]:
    async def who_am_i(request: web.Request) -> web.Response:
        user = request[USER]
        return _answer(_WHO_AM_I, status={"userInfo": {"username": user.name, "uid": str(user.uid)}})

    async def can_i(request: web.Request) -> web.Response:
        body, _ = bodies.decode(await bodies.read(request), request.content_type)
        try:
            question = msgspec.convert(body, _AccessReview).spec
        except msgspec.ValidationError as error:
            raise BadRequest(f"ask about a verb and a resource, as in `can-i create trainjobs`: {error}") from error
        return _answer(_CAN_I, spec=question, status=_verdict(registry, request[USER], question.resource_attributes))

    return [web.post(_WHO_AM_I.path(), who_am_i), web.post(_CAN_I.path(), can_i)]


def _answer(kind: Kind, **fields: object) -> web.Response:
    return reply({"apiVersion": kind.api_version, "kind": kind.name, "metadata": {}, **fields}, code=201)


def _verdict(registry: Registry, user: User, action: _Action) -> Json:
    if "*" in (action.verb, action.resource):
        return {"allowed": user.admin}
    kind = next((k for k in KINDS if k.plural == action.resource and action.group in (k.group, "*")), None)
    verb = _SAME_VERB.get(action.verb, action.verb)
    if kind is None or verb not in ("get", "list", "watch", "create", "update", "delete"):
        return {"allowed": False, "reason": f"Trainshed cannot {action.verb} {action.resource} for anyone"}
    obj = registry.store.get(kind, action.name, action.namespace)
    try:
        registry.policy.authorize(user, verb, kind, obj, action.subresource)
    except Forbidden as refusal:
        return {"allowed": False, "reason": str(refusal)}
    return {"allowed": True}
