"""What the server says that it serves."""

from collections import defaultdict

from aiohttp import web

from trainshed.api.kinds import JOB_KINDS, POD, SERVICE, Kind
from trainshed.api.objects import Json
from trainshed.server.rest.calls import RESOURCES, group_version, root_path, subresources
from trainshed.server.rest.replies import reply
from trainshed.server.rest.reviews import REVIEWS

# The release of Kubernetes whose API this follows. kubectl warns of a distance from its own.
_VERSION = {"major": "1", "minor": "34", "gitVersion": "v1.34.0+trainshed", "platform": "linux"}
_VERSION |= dict.fromkeys(("buildDate", "compiler", "gitCommit", "gitTreeState", "goVersion"), "")

_VERBS = {
    "": ["create", "delete", "deletecollection", "get", "list", "patch", "update", "watch"],
    "status": ["get", "patch", "update"],
    "log": ["get"],
}


def routes() -> list[web.RouteDef]:
    served: defaultdict[str, defaultdict[str, list[Json]]] = defaultdict(lambda: defaultdict(list))
    for (group, version, _), kind in RESOURCES.items():
        served[group][version] += [_resource(kind, part, _VERBS[part]) for part in ("", *subresources(kind))]
    for kind in REVIEWS:
        served[kind.group][kind.versions[0]].append(_resource(kind, "", ["create"]))

    groups = [_group(group, list(versions)) for group, versions in served.items() if group]
    pages: dict[str, Json] = {
        "/api": {"kind": "APIVersions", "versions": list(served[""]), "serverAddressByClientCIDRs": []},
        "/apis": {"kind": "APIGroupList", "groups": groups},
        **{f"/apis/{group['name']}": {"kind": "APIGroup"} | group for group in groups},
    }
    for group, versions in served.items():
        for version, resources in versions.items():
            listing = {"groupVersion": group_version(group, version), "resources": resources}
            pages[root_path(group, version)] = {"kind": "APIResourceList"} | listing
    pages = {path: {"apiVersion": "v1"} | page for path, page in pages.items()} | {"/version": _VERSION}

    async def serve(request: web.Request) -> web.Response:
        return reply(pages[request.path.removesuffix("/")])

    # Python's client ends these paths with a slash, and Go's does not.
    return [web.get(path + ending, serve) for path in pages for ending in ("", "/")]


def _group(name: str, versions: list[str]) -> Json:
    entries = [{"groupVersion": group_version(name, version), "version": version} for version in versions]
    return {"name": name, "versions": entries, "preferredVersion": entries[0]}


def _resource(kind: Kind, subresource: str, verbs: list[str]) -> Json:
    resource = {"kind": kind.name, "namespaced": kind.namespaced, "verbs": verbs}
    if subresource:
        return resource | {"name": f"{kind.plural}/{subresource}", "singularName": ""}
    return resource | {
        "name": kind.plural,
        "singularName": kind.name.lower(),
        "shortNames": kind.short_names,
        "categories": ["all"] if kind in (POD, SERVICE, *JOB_KINDS) else [],
    }
