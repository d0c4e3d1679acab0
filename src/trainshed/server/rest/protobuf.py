"""Protobuf request bodies, which `kubectl create KIND` and Go's clients send for Kubernetes' own kinds.

The tables hold the fields that those commands can set. A body that sets any other is refused.
"""

from base64 import b64encode
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from trainshed.api.errors import BadRequest
from trainshed.api.objects import Json, timestamp
from trainshed.server.rest.replies import UnsupportedMediaType

_MAGIC = b"k8s\0"
_VARINT, _DELIMITED = 0, 2
_USE_JSON = "send it as JSON, as `kubectl create -f` does"


class _Field(NamedTuple):
    name: str
    read: Callable[[Any], Any]
    wire_type: int = _DELIMITED
    repeated: bool = False
    optional: bool = False
    """Go writes most fields even when they are not set, so a zero means nothing. Here it does."""


_Message = dict[int, _Field]


def decode(data: bytes) -> Json:
    try:
        if not data.startswith(_MAGIC):
            raise ValueError("it lacks Kubernetes' prefix")
        envelope = _read(_ENVELOPE, data.removeprefix(_MAGIC))
        identity: Json = envelope.get("type", {})
        if identity.get("kind") not in _KINDS:
            raise UnsupportedMediaType(
                f"{identity.get('kind', 'a body of no kind')} is not read as protobuf; {_USE_JSON}"
            )
        return identity | _read(_KINDS[identity["kind"]], envelope.get("object", b""))
    except (ValueError, OverflowError, OSError) as error:
        raise BadRequest(f"the request's body is not valid protobuf: {error}") from error


def _read(message: _Message, data: bytes) -> Json:
    found: Json = {}
    for number, wire_type, raw in _records(data):
        field = message.get(number)
        if field is None:
            if raw:
                raise UnsupportedMediaType(f"the body sets a field that is not read from protobuf; {_USE_JSON}")
        elif wire_type != field.wire_type:
            raise ValueError(f"{field.name} has the wrong type")
        elif field.repeated:
            found.setdefault(field.name, []).append(field.read(raw))
        elif isinstance(value := field.read(raw), dict) and field.name in found:
            found[field.name] |= value  # A map arrives entry by entry.
        elif value or field.optional:
            found[field.name] = value
    return found


def _records(data: bytes) -> Iterator[tuple[int, int, int | bytes]]:
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for index, byte in enumerate(data[position : position + 10]):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                position += index + 1
                return value
        raise ValueError("a number does not end")

    while position < len(data):
        number, wire_type = divmod(varint(), 8)
        value = varint()
        if wire_type == _VARINT:
            yield number, wire_type, value
        elif wire_type == _DELIMITED and position + value <= len(data):
            yield number, wire_type, data[position : position + value]
            position += value
        else:
            raise ValueError(f"field {number} is cut short, or has a type that Kubernetes does not use")


def _text(name: str, *, repeated: bool = False) -> _Field:
    return _Field(name, bytes.decode, repeated=repeated)


def _integer(name: str, *, optional: bool = False) -> _Field:
    return _Field(name, lambda raw: (raw + 2**63) % 2**64 - 2**63, _VARINT, optional=optional)


def _flag(name: str, *, optional: bool = False) -> _Field:
    return _Field(name, bool, _VARINT, optional=optional)


def _nested(name: str, message: _Message, *, repeated: bool = False) -> _Field:
    return _Field(name, lambda raw: _read(message, raw), repeated=repeated)


def _map(name: str, read: Callable[[bytes], str] = bytes.decode) -> _Field:
    def entry(raw: bytes) -> Json:
        pair = _read({1: _text("key"), 2: _Field("value", read)}, raw)
        return {pair.get("key", ""): pair.get("value", "")}

    return _Field(name, entry)


def _time(name: str) -> _Field:
    return _Field(name, lambda raw: raw and timestamp(_read({1: _integer("s"), 2: _integer("ns")}, raw).get("s", 0)))


def _base64(raw: bytes) -> str:
    return b64encode(raw).decode()


def _quantity(raw: bytes) -> str:
    return str(_read({1: _text("text")}, raw).get("text", "0"))


def _port(raw: bytes) -> Any:
    either = _read({1: _integer("type"), 2: _integer("number"), 3: _text("name")}, raw)
    return either.get("name") or either.get("number")


_ENVELOPE = {1: _nested("type", {1: _text("apiVersion"), 2: _text("kind")}), 2: _Field("object", bytes)}
_OWNER = {
    1: _text("kind"),
    3: _text("name"),
    4: _text("uid"),
    5: _text("apiVersion"),
    6: _flag("controller"),
    7: _flag("blockOwnerDeletion"),
}
_METADATA = _nested(
    "metadata",
    {
        1: _text("name"),
        2: _text("generateName"),
        3: _text("namespace"),
        5: _text("uid"),
        6: _text("resourceVersion"),
        7: _integer("generation"),
        8: _time("creationTimestamp"),
        9: _time("deletionTimestamp"),
        11: _map("labels"),
        12: _map("annotations"),
        13: _nested("ownerReferences", _OWNER, repeated=True),
        14: _text("finalizers", repeated=True),
        17: _Field("managedFields", lambda _: None),  # The server keeps its own.
    },
)
_CONTAINER = {
    1: _text("name"),
    2: _text("image"),
    3: _text("command", repeated=True),
    4: _text("args", repeated=True),
    5: _text("workingDir"),
    7: _nested("env", {1: _text("name"), 2: _text("value")}, repeated=True),
    8: _nested("resources", {1: _map("limits", _quantity), 2: _map("requests", _quantity)}),
}
_POD_SPEC = {2: _nested("containers", _CONTAINER, repeated=True), 3: _text("restartPolicy"), 6: _text("dnsPolicy")}
_JOB_SPEC = {
    1: _integer("parallelism", optional=True),
    2: _integer("completions", optional=True),
    6: _nested("template", {1: _METADATA, 2: _nested("spec", _POD_SPEC)}),
    7: _integer("backoffLimit", optional=True),
    10: _flag("suspend", optional=True),
}
_PORT = {
    1: _text("name"),
    2: _text("protocol"),
    3: _integer("port"),
    4: _Field("targetPort", _port),
    5: _integer("nodePort"),
}
_SERVICE_SPEC = {
    1: _nested("ports", _PORT, repeated=True),
    2: _map("selector"),
    3: _text("clusterIP"),
    4: _text("type"),
    10: _text("externalName"),
}
_TAINT = {1: _text("key"), 2: _text("value"), 3: _text("effect"), 4: _time("timeAdded")}
_NODE_CONDITION = {
    1: _text("type"),
    2: _text("status"),
    3: _time("lastHeartbeatTime"),
    4: _time("lastTransitionTime"),
    5: _text("reason"),
    6: _text("message"),
}
_NODE_STATUS = {
    1: _map("capacity", _quantity),
    2: _map("allocatable", _quantity),
    4: _nested("conditions", _NODE_CONDITION, repeated=True),
    6: _nested("daemonEndpoints", {1: _nested("kubeletEndpoint", {})}),
    7: _nested("nodeInfo", {}),
}
_ACTION = dict(enumerate(map(_text, ("namespace", "verb", "group", "version", "resource", "subresource", "name")), 1))
_URL = {1: _text("path"), 2: _text("verb")}

_KINDS: dict[str, _Message] = {
    "Namespace": {
        1: _METADATA,
        2: _nested("spec", {1: _text("finalizers", repeated=True)}),
        3: _nested("status", {1: _text("phase")}),
    },
    "ConfigMap": {1: _METADATA, 2: _map("data"), 3: _map("binaryData", _base64), 4: _flag("immutable")},
    "Secret": {1: _METADATA, 2: _map("data", _base64), 3: _text("type"), 4: _map("stringData"), 5: _flag("immutable")},
    "Service": {
        1: _METADATA,
        2: _nested("spec", _SERVICE_SPEC),
        3: _nested("status", {1: _nested("loadBalancer", {})}),
    },
    "Node": {
        1: _METADATA,
        2: _nested("spec", {4: _flag("unschedulable"), 5: _nested("taints", _TAINT, repeated=True)}),
        3: _nested("status", _NODE_STATUS),
    },
    "Job": {1: _METADATA, 2: _nested("spec", _JOB_SPEC), 3: _nested("status", {})},
    "PriorityClass": {
        1: _METADATA,
        2: _integer("value", optional=True),
        3: _flag("globalDefault"),
        4: _text("description"),
        5: _text("preemptionPolicy"),
    },
    "DeleteOptions": {
        1: _integer("gracePeriodSeconds", optional=True),
        2: _nested("preconditions", {1: _text("uid"), 2: _text("resourceVersion")}),
        3: _flag("orphanDependents"),
        4: _text("propagationPolicy"),
        5: _text("dryRun", repeated=True),
    },
    "SelfSubjectAccessReview": {
        1: _METADATA,
        2: _nested("spec", {1: _nested("resourceAttributes", _ACTION), 2: _nested("nonResourceAttributes", _URL)}),
        3: _nested("status", {}),
    },
}
