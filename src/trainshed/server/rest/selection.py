"""Which objects a list, a watch or a deletion is about."""

import re
from collections.abc import Iterable

from trainshed.api import keys, selectors
from trainshed.api.kinds import JOB_KINDS, POD
from trainshed.api.objects import Json, labels_of, name_of, namespace_of, uid_of
from trainshed.cluster.interface import Cluster
from trainshed.server.registry import Policy
from trainshed.server.rest.calls import Call

# The SDK's `list_jobs` asks for each job's pods in turn, which must not read the whole shelf each time.
_JOB_LABELS = (keys.JOBSET_NAME, keys.JOB_NAME)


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


def find(cluster: Cluster, selection: Selection) -> list[Json]:
    """In order of namespace and name, as Kubernetes lists them."""
    picked = filter(None, map(selection.pick, _candidates(cluster, selection.call)))
    return sorted(picked, key=lambda obj: (namespace_of(obj), name_of(obj)))


def _candidates(cluster: Cluster, call: Call) -> Iterable[Json | None]:
    if call.namespace or not call.kind.namespaced:
        if name := _equalities(call.option("fieldSelector")).get("metadata.name"):
            return [cluster.get(call.kind, name, call.namespace)]
        for label, value in _equalities(call.option("labelSelector")).items():
            if call.kind is POD and label in _JOB_LABELS:
                pods = [pod for pod in cluster.at_hand(POD, call.namespace) if labels_of(pod).get(label) == value]
                for job in filter(None, (cluster.get(kind, value, call.namespace) for kind in JOB_KINDS)):
                    pods += cluster.owned_by(uid_of(job), POD)
                return {uid_of(pod): pod for pod in pods}.values()
    return cluster.each(call.kind, call.namespace)


def _equalities(selector: str) -> dict[str, str]:
    """The plain `key=value` terms of a valid selector."""
    terms = (re.fullmatch(r"([\w./-]+)==?([\w.-]+)", term) for term in selector.split(","))
    return {term[1]: term[2] for term in terms if term}
