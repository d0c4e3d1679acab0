"""Who may do what: the operator's and the researchers' roles, and the rule that a job's owner is its submitter."""

from collections.abc import Iterable
from typing import NamedTuple

from trainshed.api import keys, kinds
from trainshed.api.kinds import JOB_KINDS, Kind
from trainshed.api.objects import Json
from trainshed.jobs.handoff import POD_GROUPS
from trainshed.operator.install.documents import NAME, document

_RBAC = "rbac.authorization.k8s.io"
_ADMISSION = "admissionregistration.k8s.io/v1"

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
    # For pools that grow: a pool's finalizer, and closing and deleting the nodes of its machines.
    _Grant(OPERATOR, "update", [kinds.RESOURCE_POOL]),
    _Grant(OPERATOR, "update delete", [kinds.NODE]),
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


def access() -> list[Json]:
    operator = {"kind": "ServiceAccount", "name": NAME, "namespace": keys.SYSTEM_NAMESPACE}
    signed_in = {"kind": "Group", "name": "system:authenticated", "apiGroup": _RBAC}
    aggregated = {f"{_RBAC}/aggregate-to-{role}": "true" for role in ("edit", "admin")}
    return [
        document("v1", "ServiceAccount", NAME, keys.SYSTEM_NAMESPACE),
        *_bound(OPERATOR, operator),
        *_bound(OPERATOR_AT_HOME, operator, keys.SYSTEM_NAMESPACE),
        *_bound(EVERYONE, signed_in, keys.SYSTEM_NAMESPACE),
        _role(RESEARCHER, labels=aggregated),
        _role(OBSERVER),
        *_ownership(),
    ]


def _role(name: str, namespace: str = "", labels: Json | None = None) -> Json:
    rules = [rule for grant in _GRANTS if grant.role == name for rule in _rules(grant)]
    return document(f"{_RBAC}/v1", "Role" if namespace else "ClusterRole", name, namespace, labels, rules=rules)


def _bound(name: str, subject: Json, namespace: str = "") -> list[Json]:
    role = _role(name, namespace)
    binding = document(f"{_RBAC}/v1", f"{role['kind']}Binding", name, namespace, subjects=[subject])
    return [role, binding | {"roleRef": {"apiGroup": _RBAC, "kind": role["kind"], "name": name}}]


def _rules(grant: _Grant) -> list[Json]:
    limits = {"verbs": grant.verbs.split()} | ({"resourceNames": [grant.name]} if grant.name else {})
    return [resources | limits for resources in _by_group(grant.kinds, grant.subresource)]


def _by_group(some: Iterable[Kind], subresource: str = "") -> list[Json]:
    groups: dict[str, list[str]] = {}
    for kind in some:
        groups.setdefault(kind.group, []).append(f"{kind.plural}/{subresource}".rstrip("/"))
    return [{"apiGroups": [group], "resources": resources} for group, resources in groups.items()]


def _ownership() -> list[Json]:
    """A job may name no owner, since kubectl and the Kubeflow SDK name none and no stable API could add one."""
    name, owner = "trainshed-job-owner", f"metadata.?annotations[?'{keys.OWNER}'].orValue('')"
    field = f"the annotation {keys.OWNER}"
    writes = {"apiVersions": ["*"], "operations": ["CREATE", "UPDATE"]}
    spec = {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [resources | writes for resources in _by_group(JOB_KINDS)]},
        "validations": [
            {
                "expression": f"oldObject != null || object.{owner} in ['', request.userInfo.username]",
                "messageExpression": f"'{field} must be your own name, ' + request.userInfo.username + ', or absent'",
            },
            {
                "expression": f"oldObject == null || object.{owner} == oldObject.{owner}",
                "message": f"{field} never changes; leave it as it is",
            },
        ],
    }
    binding = {"policyName": name, "validationActions": ["Deny"]}
    return [
        document(_ADMISSION, "ValidatingAdmissionPolicy", name, spec=spec),
        document(_ADMISSION, "ValidatingAdmissionPolicyBinding", name, spec=binding),
    ]
