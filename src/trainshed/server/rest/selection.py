"""Which objects a list, a watch or a deletion is about."""

import re
from collections.abc import Iterable

from trainshed.api import keys, selectors
from trainshed.api.kinds import POD
from trainshed.api.objects import Json, labels_of, name_of, namespace_of
from trainshed.cluster.interface import Change, Cluster
from trainshed.server.registry import Policy
from trainshed.server.rest.calls import Call

# The SDK's `list_jobs` asks for each job's pods in turn, which would be quadratic without an index.
_JOB_LABELS = ("jobset.sigs.k8s.io/jobset-name", keys.JOB_NAME)


class Selection:
    def __init__(self, call: Call, policy: Policy) -> None:
        self.call, self._policy = call, policy
        self._labels = selectors.parse_labels(call.option("labelSelector"))
        self._fields = selectors.parse_fields(call.kind, call.option("fieldSelector"))
        self._all = not (call.option("labelSelector") or call.option("fieldSelector"))

    def pick(self, obj: Json | None) -> Json | None:
        """The object as the caller may see it, if it is selected."""
        if obj is None or not (self._all or (self._labels(labels_of(obj)) and self._fields(obj))):
            return None
        return self._policy.visible(self.call.user, self.call.kind, obj)


class Finder:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._pods: dict[tuple[str, str, str], dict[str, Json]] = {}
        cluster.subscribe(POD, self._on_pod)

    def find(self, selection: Selection) -> list[Json]:
        """In order of namespace and name, as Kubernetes lists them."""
        picked = filter(None, map(selection.pick, self._candidates(selection.call)))
        return sorted(picked, key=lambda obj: (namespace_of(obj), name_of(obj)))

    def _candidates(self, call: Call) -> Iterable[Json | None]:
        if call.namespace or not call.kind.namespaced:
            if name := _equalities(call.option("fieldSelector")).get("metadata.name"):
                return [self._cluster.get(call.kind, name, call.namespace)]
            for label, value in _equalities(call.option("labelSelector")).items():
                if call.kind is POD and label in _JOB_LABELS:
                    return self._pods.get((call.namespace, label, value), {}).values()
        return self._cluster.all(call.kind, call.namespace)

    def _on_pod(self, change: Change) -> None:
        name = name_of(change.obj)
        for entry in _entries(change.old) if change.old else ():
            del self._pods[entry][name]
            if not self._pods[entry]:
                del self._pods[entry]
        for entry in () if change.deleted else _entries(change.obj):
            self._pods.setdefault(entry, {})[name] = change.obj


def _entries(pod: Json) -> list[tuple[str, str, str]]:
    labels = labels_of(pod)
    return [(namespace_of(pod), label, labels[label]) for label in _JOB_LABELS if label in labels]


def _equalities(selector: str) -> dict[str, str]:
    """The plain `key=value` terms of a valid selector."""
    terms = (re.fullmatch(r"([\w./-]+)==?([\w.-]+)", term) for term in selector.split(","))
    return {term[1]: term[2] for term in terms if term}
