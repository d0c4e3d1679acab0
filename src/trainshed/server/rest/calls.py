"""What a request asks for: its path and its options."""

from aiohttp import hdrs, web
from msgspec import Struct

from trainshed.api.errors import BadRequest, NotFound
from trainshed.api.kinds import KINDS, NAMESPACE, POD, Kind
from trainshed.cluster.interface import Key
from trainshed.server.identity import USER, User
from trainshed.server.rest import sdk

RESOURCES = {(kind.group, version, kind.plural): kind for kind in KINDS for version in kind.versions}


def group_version(group: str, version: str) -> str:
    return f"{group}/{version}".lstrip("/")


def root_path(group: str, version: str) -> str:
    return f"/apis/{group}/{version}" if group else f"/api/{version}"


def subresources(kind: Kind) -> list[str]:
    return ["status"] * kind.has_status + ["log"] * (kind is POD)


class Call(Struct, frozen=True):
    request: web.Request
    user: User
    kind: Kind
    version: str
    namespace: str
    name: str
    subresource: str

    @classmethod
    def of(cls, request: web.Request) -> Call:
        group, version = request.match_info.get("group", ""), request.match_info["version"]
        steps = request.match_info["path"].removesuffix("/").split("/")
        namespace = ""
        if steps[0] == NAMESPACE.plural and len(steps) > 2 and steps[2] not in subresources(NAMESPACE):
            _, namespace, *steps = steps
        plural, name, subresource = (*steps, "", "")[:3]
        kind = RESOURCES.get((group, version, plural))
        if kind is None or len(steps) > 3 or "" in steps or subresource not in ("", *subresources(kind)):
            raise NotFound(f"Trainshed does not serve {request.path}; `kubectl api-resources` lists what it serves")
        if bool(namespace) != kind.namespaced and (namespace or name):
            raise NotFound(f"nothing is at {request.path}; a {kind.name} is at {kind.path('NAMESPACE', 'NAME')}")
        return cls(request, request[USER], kind, version, namespace, name, subresource)

    @property
    def key(self) -> Key:
        return Key(self.kind, self.namespace, self.name)

    @property
    def api_version(self) -> str:
        return group_version(self.kind.group, self.version)

    @property
    def dry_run(self) -> bool:
        return bool(self.choice("dryRun", "", "All"))

    @property
    def validation(self) -> str:
        """What to do about unknown and repeated fields."""
        return self.choice("fieldValidation", "Warn", "Strict", "Ignore")

    @property
    def manager(self) -> str:
        """The name under which `managedFields` records this write."""
        agent = self.request.headers.get(hdrs.USER_AGENT, "").partition("/")[0]
        return "".join(filter(str.isprintable, self.option("fieldManager") or agent))[:128] or "unknown"

    @property
    def may_be_sdk(self) -> bool:
        return self.request.headers.get(hdrs.USER_AGENT, "").startswith(sdk.AGENT)

    def option(self, name: str) -> str:
        return self.request.query.get(name, "")

    def choice(self, name: str, default: str, *others: str) -> str:
        value = self.option(name) or default
        if value != default and value not in others:
            raise BadRequest(f'{name} cannot be "{value}"; use {" or ".join(filter(None, (default, *others)))}')
        return value

    def flag(self, name: str) -> bool:
        # Python's clients write True and False.
        return self.choice(name, "false", "true", "False", "True", "0", "1") in ("true", "True", "1")

    def number(self, name: str) -> int | None:
        value = self.option(name)
        if value and not (value.isascii() and value.isdigit() and len(value) <= 18):
            raise BadRequest(f'{name} must be a whole number, 0 or more, and not "{value}"')
        return int(value) if value else None
