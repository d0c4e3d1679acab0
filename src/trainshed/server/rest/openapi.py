"""OpenAPI: enough for `kubectl explain`, and for kubectl to leave validation to the server."""

from aiohttp import web

from trainshed.api import schema
from trainshed.api.errors import NotFound
from trainshed.api.objects import Json
from trainshed.server.rest.calls import RESOURCES, root_path
from trainshed.server.rest.replies import reply

_GVK = "x-kubernetes-group-version-kind"
_ROOTS = {root_path(group, version).lstrip("/"): (group, version) for group, version, _ in RESOURCES}


def routes() -> list[web.RouteDef]:
    return [web.get("/openapi/v2", _v2), web.get("/openapi/v3", _index), web.get("/openapi/v3/{root:.+}", _v3)]


async def _v2(_: web.Request) -> web.Response:
    """An empty protobuf message. Given a 404, kubectl cannot apply a `kind: List`."""
    return web.Response(body=b"")


async def _index(_: web.Request) -> web.Response:
    return reply({"paths": {root: {"serverRelativeURL": f"/openapi/v3/{root}"} for root in _ROOTS}})


async def _v3(request: web.Request) -> web.Response:
    if request.match_info["root"] not in _ROOTS:
        raise NotFound(f"nothing is at {request.path}; /openapi/v3 lists the documents")
    return reply(_document(*_ROOTS[request.match_info["root"]]))


def _document(group: str, version: str) -> Json:
    paths, schemas = {}, {}
    for kind in (kind for place, kind in RESOURCES.items() if place[:2] == (group, version)):
        identity = {"group": group, "version": version, "kind": kind.name}
        name = ".".join([*reversed((group or "core").split(".")), version, kind.name])
        schemas[name] = schema.openapi(kind, version) | {_GVK: [identity]}
        answer = {
            "description": "OK",
            "content": {"application/json": {"schema": {"$ref": f"#/components/schemas/{name}"}}},
        }
        operation = {_GVK: identity, "responses": {"200": answer}}
        options = [
            {"name": name, "in": "query", "schema": {"type": "string"}} for name in ("dryRun", "fieldValidation")
        ]
        # Offered the strategic type, kubectl would look in the schema for each list's merge key.
        body = {"content": {"application/merge-patch+json": {"schema": {"type": "object"}}}}
        scope = "/namespaces/{namespace}" if kind.namespaced else ""
        paths[f"{root_path(group, version)}{scope}/{kind.plural}/{{name}}"] = {
            "get": operation,
            "patch": operation | {"parameters": options, "requestBody": body},
        }
    info = {"title": "Trainshed", "version": version}
    return {"openapi": "3.0.0", "info": info, "paths": paths, "components": {"schemas": schemas}}
