"""Label selectors, node affinity and taints, by Kubernetes' rules."""

from collections.abc import Iterable

from trainshed.scheduler.specs import Labels, NodeTerm, Operator, PodSet, Requirement, Taint, Toleration


def selects(requirements: Iterable[Requirement], labels: Labels) -> bool:
    return all(_holds(requirement, labels.get(requirement.key)) for requirement in requirements)


def _holds(requirement: Requirement, value: str | None) -> bool:
    match requirement.operator:
        case Operator.IN:
            return value in requirement.values
        case Operator.NOT_IN:
            return value not in requirement.values
        case Operator.EXISTS:
            return value is not None
        case Operator.DOES_NOT_EXIST:
            return value is None
    try:
        (bound,) = requirement.values
        excess = int(value or "") - int(bound)
    except ValueError:
        return False
    return excess > 0 if requirement.operator is Operator.GT else excess < 0


def attracts(affinity: tuple[NodeTerm, ...], name: str, labels: Labels) -> bool:
    """Whether a node passes a required node affinity. An empty term matches nothing."""
    return not affinity or any(
        (term.labels or term.names) and selects(term.labels, labels) and all(_holds(r, name) for r in term.names)
        for term in affinity
    )


def compatible(pod_set: PodSet, flavor_labels: Labels) -> bool:
    """Whether the pods could run on a node with a flavor's labels. Keys that it does not set may be anything."""
    if any(flavor_labels.get(key, value) != value for key, value in pod_set.node_selector.items()):
        return False
    return not pod_set.affinity or any(
        selects((r for r in term.labels if r.key in flavor_labels), flavor_labels) for term in pod_set.affinity
    )


def untolerated(taints: Iterable[Taint], tolerations: tuple[Toleration, ...]) -> Taint | None:
    """The first taint that keeps the pods away."""
    for taint in taints:
        if taint.effect != "PreferNoSchedule" and not any(_tolerates(t, taint) for t in tolerations):
            return taint
    return None


def _tolerates(toleration: Toleration, taint: Taint) -> bool:
    return (
        toleration.effect in ("", taint.effect)
        and toleration.key in ("", taint.key)
        and toleration.value in (None, taint.value)
    )
