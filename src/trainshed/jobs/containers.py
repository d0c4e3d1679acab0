"""Reading and editing the containers of a pod spec. Edits return copies that share whatever did not change."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

from trainshed.api import pods
from trainshed.api.objects import Json
from trainshed.jobs.gang import Role

# Whole devices and MIG slices of any vendor, but not shares such as `nvidia.com/gpumem`.
_GPU = re.compile(r"(^|/)(gpu($|\.)|mig-)", re.IGNORECASE)


def all_containers(spec: Json) -> list[Json]:
    return [*(spec.get("initContainers") or ()), *spec["containers"]]


def named(items: Iterable[Json] | None, name: str) -> Json | None:
    return next((item for item in items or () if item.get("name") == name), None)


def upsert(items: Iterable[Json] | None, new: Iterable[Json], key: str = "name") -> list[Json]:
    """Each new item takes the place of the one with its key, or else goes at the end."""
    return list({item[key]: item for item in (*(items or ()), *new)}.values())


def requests_of(container: Json) -> dict[str, int]:
    return pods.requests({"containers": [container]})


def gpus_of(container: Json) -> int:
    return sum(amount for resource, amount in requests_of(container).items() if _GPU.search(resource))


def literal(name: str, value: object) -> Json:
    """A variable that reaches the process as it is: a kubelet expands `$(NAME)`, and turns `$$` into `$`."""
    return {"name": name, "value": str(value).replace("$", "$$")}


def edit_containers(spec: Json, edit: Callable[[Json], Json], names: Collection[str] | None = None) -> Json:
    """Edit the containers with those names, or all. Init containers are among them."""
    return spec | {
        group: [edit(c) if names is None or c["name"] in names else c for c in spec[group]]
        for group in ("initContainers", "containers")
        if spec.get(group)
    }


def with_container(role: Role, name: str, edit: Callable[[Json], Json]) -> Role:
    return replace(role, template=role.template | {"spec": edit_containers(role.template["spec"], edit, [name])})


def with_env(spec: Json, variables: Mapping[str, object], names: Collection[str] | None = None) -> Json:
    """Set variables over the user's own. They go first, so that the user's values can refer to them."""
    ours = [literal(name, value) for name, value in variables.items()]
    return edit_containers(
        spec, lambda c: c | {"env": ours + [v for v in c.get("env") or () if v["name"] not in variables]}, names
    )


def with_default_env(spec: Json, variables: Mapping[str, object], names: Collection[str] | None = None) -> Json:
    """Set the variables that the user has not."""

    def edit(container: Json) -> Json:
        theirs = container.get("env") or []
        taken = {variable["name"] for variable in theirs}
        return container | {"env": [literal(k, v) for k, v in variables.items() if k not in taken] + theirs}

    return edit_containers(spec, edit, names)


def with_volume(spec: Json, volume: Json, path: str, names: Collection[str]) -> Json:
    mount = {"name": volume["name"], "mountPath": path}
    spec = edit_containers(
        spec, lambda c: c | {"volumeMounts": upsert(c.get("volumeMounts"), [mount], "mountPath")}, names
    )
    return spec | {"volumes": upsert(spec.get("volumes"), [volume])}


def with_port(spec: Json, port: Json, name: str) -> Json:
    """Declare a port, unless the container has declared that number itself."""

    def edit(container: Json) -> Json:
        ports = container.get("ports") or []
        declared = any(p.get("containerPort") == port["containerPort"] for p in ports)
        return container if declared else container | {"ports": [*ports, port]}

    return edit_containers(spec, edit, [name])
