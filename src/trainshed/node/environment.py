"""A container's variables and command, worked out as a kubelet would."""

import base64
import json
import math
import os
import re
from collections.abc import Callable, Mapping

from trainshed.api import quantity
from trainshed.api.kinds import CONFIG_MAP, NODE, SECRET, Kind
from trainshed.api.objects import Json, dig, namespace_of, owner_of
from trainshed.cluster.interface import Cluster
from trainshed.node.plan import CannotStart

LOOPBACK = "127.0.0.1"

_REFERENCE = re.compile(r"\$(?:\$|\(([^)]*)\))")
_SUBSCRIPT = re.compile(r"metadata\.(labels|annotations)\['(.*)'\]")


class Belongings:
    """The objects that one user's pods may use: their own, and administrators' ConfigMaps."""

    def __init__(self, cluster: Cluster, user: str, is_admin: Callable[[str], bool]) -> None:
        self._cluster, self._user, self._is_admin = cluster, user, is_admin

    def get(self, kind: Kind, name: str, namespace: str = "") -> Json | None:
        obj = self._cluster.get(kind, name, namespace)
        if (
            obj
            and kind.namespaced
            and (owner := owner_of(obj)) != self._user
            and not (kind is CONFIG_MAP and self._is_admin(owner))
        ):
            raise CannotStart(f"{kind.name} \"{name}\" is {owner}'s, and a job may use only its owner's")
        return obj


def missing(kind: Kind, name: str, pod: Json) -> CannotStart:
    return CannotStart(f'{kind.name} "{name}" does not exist in namespace {namespace_of(pod)}; create it first')


def expand(text: str, variables: Mapping[str, str]) -> str:
    """`$(NAME)` becomes the variable and `$$` becomes `$`. A reference to no variable stays as it is."""
    return _REFERENCE.sub(lambda m: "$" if m[1] is None else variables.get(m[1], m[0]), text)


def declared_variables(belongings: Belongings, pod: Json, container: Json) -> dict[str, str]:
    variables: dict[str, str] = {}
    for source in container.get("envFrom") or ():
        for kind, reference in ((CONFIG_MAP, source.get("configMapRef")), (SECRET, source.get("secretRef"))):
            if reference:
                values = contents(belongings, kind, pod, reference["name"], optional=reference.get("optional", False))
                variables |= {source.get("prefix", "") + key: os.fsdecode(value) for key, value in values.items()}
    for entry in container.get("env") or ():
        if source := entry.get("valueFrom"):
            value = value_from(belongings, pod, container, source)
        else:
            value = expand(entry.get("value") or "", variables)
        if value is not None:
            variables[entry["name"]] = value
    return variables


def contents(belongings: Belongings, kind: Kind, pod: Json, name: str, *, optional: bool) -> dict[str, bytes]:
    """What a ConfigMap or Secret of the pod's namespace holds."""
    obj = belongings.get(kind, name, namespace_of(pod))
    if obj is None:
        if optional:
            return {}
        raise missing(kind, name, pod)
    text, encoded = (obj.get("data"), obj.get("binaryData")) if kind is CONFIG_MAP else (None, obj.get("data"))
    decoded = {key: base64.b64decode(value) for key, value in (encoded or {}).items()}
    return decoded | {key: value.encode() for key, value in (text or {}).items()}


def field_value(pod: Json, path: str) -> str:
    if subscript := _SUBSCRIPT.fullmatch(path):
        return str(dig(pod, "metadata", subscript[1], subscript[2], default=""))
    if path in ("metadata.labels", "metadata.annotations"):
        pairs = sorted(dig(pod, *path.split("."), default={}).items())
        return "\n".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in pairs)
    if path in ("status.podIP", "status.podIPs", "status.hostIP", "status.hostIPs"):
        return LOOPBACK
    return str(dig(pod, *path.split("."), default=""))


def value_from(belongings: Belongings, pod: Json, container: Json, source: Json) -> str | None:
    if reference := source.get("fieldRef"):
        return field_value(pod, reference["fieldPath"])
    if reference := source.get("resourceFieldRef"):
        return _resource_value(belongings, pod, container, reference)
    kind = CONFIG_MAP if "configMapKeyRef" in source else SECRET
    reference = source.get("configMapKeyRef") or source.get("secretKeyRef")
    if not reference:
        raise CannotStart(f"a variable cannot be taken from {', '.join(source)} on this machine")
    optional = reference.get("optional", False)
    value = contents(belongings, kind, pod, reference["name"], optional=optional).get(reference["key"])
    if value is None and not optional:
        raise CannotStart(f'{kind.name} "{reference["name"]}" has no key {reference["key"]}')
    return None if value is None else os.fsdecode(value)


def _resource_value(belongings: Belongings, pod: Json, container: Json, reference: Json) -> str:
    bound, _, resource = reference["resource"].partition(".")
    container = next((c for c in pod["spec"]["containers"] if c["name"] == reference.get("containerName")), container)
    amount = dig(container, "resources", bound, resource) or dig(container, "resources", "limits", resource)
    if amount is None and bound == "limits":
        amount = dig(belongings.get(NODE, pod["spec"]["nodeName"]), "status", "allocatable", resource)
    divisor = quantity.parse(reference.get("divisor") or 1, resource) or quantity.parse(1, resource)
    return str(math.ceil(quantity.parse(amount or 0, resource) / divisor))
