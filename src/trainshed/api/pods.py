"""What a pod asks of its node, and whether it still does."""

from trainshed.api import keys, quantity
from trainshed.api.objects import Json, annotations_of, dig

DEFAULT_GRACE = 30


def has_ended(pod: Json) -> bool:
    return dig(pod, "status", "phase") in ("Succeeded", "Failed")


def container_statuses(pod: Json) -> list[Json]:
    return [
        s for field in ("initContainerStatuses", "containerStatuses") for s in dig(pod, "status", field, default=())
    ]


def devices_of(pod_or_node: Json) -> list[str]:
    return [device for device in annotations_of(pod_or_node).get(keys.DEVICES, "").split(",") if device]


def grace_of(pod: Json) -> int:
    return int(dig(pod, "spec", "terminationGracePeriodSeconds", default=DEFAULT_GRACE))


def requests(pod_spec: Json) -> dict[str, int]:
    """Containers and sidecars add up, an init container counts only if it needs more, and overhead comes on top."""
    running: dict[str, int] = {}
    starting: list[dict[str, int]] = []
    for container in pod_spec.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            running = _sum(running, _requested(container))
        else:
            # It runs beside the sidecars that were listed before it.
            starting.append(_sum(running, _requested(container)))
    for container in pod_spec.get("containers") or ():
        running = _sum(running, _requested(container))
    for needed in starting:
        running |= {resource: amount for resource, amount in needed.items() if amount > running.get(resource, 0)}
    if whole_pod := pod_spec.get("resources"):
        # The pod's own request replaces its containers'. Its limit stands in only where they ask for nothing.
        running = _amounts(whole_pod.get("limits")) | running | _amounts(whole_pod.get("requests"))
    return _sum(running, _amounts(pod_spec.get("overhead")))


def _sum(some: dict[str, int], more: dict[str, int]) -> dict[str, int]:
    return some | {resource: some.get(resource, 0) + amount for resource, amount in more.items()}


def _requested(container: Json) -> dict[str, int]:
    resources = container.get("resources") or {}
    return _amounts(resources.get("limits")) | _amounts(resources.get("requests"))


def _amounts(quantities: Json | None) -> dict[str, int]:
    return {resource: quantity.parse(value, resource) for resource, value in (quantities or {}).items()}
