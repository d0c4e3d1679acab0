"""Selectors, taints and tolerations, as queues, nodes and pods all write them."""

from trainshed.api.objects import Json, dig
from trainshed.scheduler.specs import NodeTerm, Operator, Requirement, Taint, Toleration


def selector(label_selector: Json) -> tuple[Requirement, ...]:
    labels = label_selector.get("matchLabels") or {}
    exact = (Requirement(key, Operator.IN, (value,)) for key, value in labels.items())
    return (*exact, *_requirements(label_selector.get("matchExpressions")))


def node_affinity(pod_spec: Json) -> tuple[NodeTerm, ...]:
    path = ("affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution", "nodeSelectorTerms")
    return tuple(
        NodeTerm(_requirements(term.get("matchExpressions")), _requirements(term.get("matchFields")))
        for term in dig(pod_spec, *path, default=())
    )


def taints(entries: list[Json] | None) -> tuple[Taint, ...]:
    return tuple(Taint(entry["key"], entry.get("value") or "", entry["effect"]) for entry in entries or ())


def tolerations(entries: list[Json] | None) -> tuple[Toleration, ...]:
    return tuple(
        Toleration(
            entry.get("key") or "",
            None if entry.get("operator") == "Exists" else entry.get("value") or "",
            entry.get("effect") or "",
        )
        for entry in entries or ()
    )


def _requirements(expressions: list[Json] | None) -> tuple[Requirement, ...]:
    return tuple(
        Requirement(entry["key"], Operator(entry["operator"]), tuple(entry.get("values") or ()))
        for entry in expressions or ()
    )
