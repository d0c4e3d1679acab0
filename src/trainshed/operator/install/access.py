"""Who may do what: the operator's and the researchers' roles."""

from collections.abc import Iterable
from typing import NamedTuple

from trainshed.api import keys, kinds
from trainshed.api.kinds import JOB_KINDS, Kind
from trainshed.api.objects import Json, name_of, namespace_of
from trainshed.jobs.handoff import POD_GROUPS
from trainshed.operator.install.documents import NAME, by_group, document

_RBAC = "rbac.authorization.k8s.io"

OPERATOR = "trainshed-operator"
"""Across the cluster."""
OPERATOR_AT_HOME = "trainshed-operator-home"
"""In the operator's own namespace."""
RESEARCHER = "trainshed-researcher"
"""To bind in a team's namespace. Kubernetes' own `edit` and `admin` include it."""
OBSERVER = "trainshed-observer"
"""To bind across the cluster: what the commands read to explain a wait."""
EVERYONE = "trainshed-info"
"""For all who are signed in."""


class _Grant(NamedTuple):
    role: str
    verbs: str
    kinds: Iterable[Kind]
    subresource: str = ""
    name: str = ""


_READ = "get list watch"
_LEASE = Kind("Lease", "leases", "coordination.k8s.io")
_TOKEN_REVIEW = Kind("TokenReview", "tokenreviews", "authentication.k8s.io")
_FACTS = (kinds.NAMESPACE, kinds.NODE, kinds.PRIORITY_CLASS, kinds.TOPOLOGY, kinds.TRAINING_RUNTIME)
_BUILT_IN = (kinds.CLUSTER_TRAINING_RUNTIME, kinds.WORKLOAD_PRIORITY_CLASS, kinds.RESOURCE_FLAVOR)
_QUEUES = (kinds.COHORT, kinds.CLUSTER_QUEUE, kinds.LOCAL_QUEUE)
_COMPANIONS = (kinds.SERVICE, kinds.CONFIG_MAP, kinds.SECRET, kinds.VOLUME_CLAIM)

_GRANTS = (
    _Grant(OPERATOR, _READ, _FACTS),
    _Grant(OPERATOR, f"{_READ} create", (*_BUILT_IN, *_QUEUES)),
    _Grant(OPERATOR, "update", [kinds.COHORT, kinds.CLUSTER_QUEUE, kinds.RESOURCE_FLAVOR, kinds.TOPOLOGY]),
    _Grant(OPERATOR, f"{_READ} update patch delete", JOB_KINDS),
    _Grant(OPERATOR, f"{_READ} create update patch delete", (kinds.WORKLOAD, kinds.POD, kinds.EVENT)),
    _Grant(OPERATOR, "update patch", (*_QUEUES, *JOB_KINDS, kinds.WORKLOAD), "status"),
    _Grant(OPERATOR, _READ, [kinds.RESOURCE_POOL]),
    # Those of a pool that is gone, or that a namespace may no longer use.
    _Grant(OPERATOR, "delete", (kinds.RESOURCE_FLAVOR, kinds.CLUSTER_QUEUE, kinds.LOCAL_QUEUE)),
    _Grant(OPERATOR, "update patch", [kinds.RESOURCE_POOL], "status"),
    _Grant(OPERATOR, "create", [_TOKEN_REVIEW]),  # To learn which pod a report is from.
    _Grant(OPERATOR, "get", [kinds.POD], "log"),  # For the dashboard.
    _Grant(OPERATOR, "create", _COMPANIONS),
    # To tell a job's own from a namesake's.
    _Grant(OPERATOR, "get", (kinds.SERVICE, kinds.CONFIG_MAP)),
    _Grant(OPERATOR, "get create delete", POD_GROUPS.values()),
    # A live Kueue or Trainer controller is known by its Lease.
    _Grant(OPERATOR, "list", [_LEASE]),
    _Grant(OPERATOR_AT_HOME, "get create update", (_LEASE, kinds.SECRET, kinds.CONFIG_MAP)),
    _Grant(OPERATOR_AT_HOME, "patch", [kinds.CONFIG_MAP], name=keys.INFO),
    _Grant(RESEARCHER, f"{_READ} create update patch delete", (*JOB_KINDS, kinds.TRAINING_RUNTIME)),
    _Grant(RESEARCHER, _READ, (kinds.LOCAL_QUEUE, kinds.WORKLOAD, kinds.POD, kinds.EVENT)),
    _Grant(RESEARCHER, "get", [kinds.POD], "log"),
    _Grant(OBSERVER, _READ, (*_FACTS, *_BUILT_IN, *_QUEUES, kinds.RESOURCE_POOL, kinds.WORKLOAD)),
    _Grant(EVERYONE, "get", [kinds.CONFIG_MAP], name=keys.INFO),
)
# A pool's finalizer, and closing and deleting the nodes of its machines.
_FOR_ELASTIC_POOLS = (
    _Grant(OPERATOR, "update", [kinds.RESOURCE_POOL]),
    _Grant(OPERATOR, "update delete", [kinds.NODE]),
)


def access(*, elastic_pools: bool) -> list[Json]:
    grants = _GRANTS + (_FOR_ELASTIC_POOLS if elastic_pools else ())
    operator = {"kind": "ServiceAccount", "name": NAME, "namespace": keys.SYSTEM_NAMESPACE}
    signed_in = {"kind": "Group", "name": "system:authenticated", "apiGroup": _RBAC}
    aggregated = {f"{_RBAC}/aggregate-to-{role}": "true" for role in ("edit", "admin")}
    return [
        document("v1", "ServiceAccount", NAME, keys.SYSTEM_NAMESPACE),
        *_bound(_role(grants, OPERATOR), operator),
        *_bound(_role(grants, OPERATOR_AT_HOME, keys.SYSTEM_NAMESPACE), operator),
        *_bound(_role(grants, EVERYONE, keys.SYSTEM_NAMESPACE), signed_in),
        _role(grants, RESEARCHER, labels=aggregated),
        _role(grants, OBSERVER),
    ]


def _role(grants: Iterable[_Grant], name: str, namespace: str = "", labels: Json | None = None) -> Json:
    rules = [rule for grant in grants if grant.role == name for rule in _rules(grant)]
    return document(f"{_RBAC}/v1", "Role" if namespace else "ClusterRole", name, namespace, labels, rules=rules)


def _bound(role: Json, subject: Json) -> list[Json]:
    name, namespace = name_of(role), namespace_of(role)
    binding = document(f"{_RBAC}/v1", f"{role['kind']}Binding", name, namespace, subjects=[subject])
    return [role, binding | {"roleRef": {"apiGroup": _RBAC, "kind": role["kind"], "name": name}}]


def _rules(grant: _Grant) -> list[Json]:
    limits = {"verbs": grant.verbs.split()} | ({"resourceNames": [grant.name]} if grant.name else {})
    return [resources | limits for resources in by_group(grant.kinds, grant.subresource)]
