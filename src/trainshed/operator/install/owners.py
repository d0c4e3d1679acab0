"""The admission policies by which a job's owner is its submitter."""

from trainshed.api import keys
from trainshed.api.kinds import BATCH_JOB, JOB_KINDS
from trainshed.api.objects import Json
from trainshed.operator.install.documents import by_group, document

_NAME = "trainshed-job-owner"
_FIELD = f"the annotation {keys.OWNER}"
_STAMPING_API = {"stamped": "v1", "stamped-beta": "v1beta1"}
_SUBMITTER = "request.userInfo.username"


def owners(mode: str) -> list[Json]:
    """kubectl and the Kubeflow SDK name no owner. Such a job is accepted (`optional`), refused, or `stamped`."""
    rules = [
        {
            "expression": f"oldObject != null || {_owner('object')} in ['', {_SUBMITTER}]",
            "messageExpression": f"'{_FIELD} must be your own name, ' + {_SUBMITTER}",
        },
        {
            "expression": f"oldObject == null || {_owner('object')} == {_owner('oldObject')}",
            "message": f"{_FIELD} never changes; leave it as it is",
        },
    ]
    if mode != "optional":
        was_queued = f"oldObject != null && {_is_queued('oldObject')}"
        fix = f"create the job with {_FIELD} set to ' + {_SUBMITTER} + ', or with `trainshed apply`"
        rules.append(
            {
                "expression": f"{_owner('object')} != '' || !{_is_queued('object')} || ({was_queued})",
                "messageExpression": f"'a job needs an owner here; {fix}'",
            }
        )
    checks = _bound("v1", "ValidatingAdmissionPolicy", {"validations": rules}, validationActions=["Deny"])
    return checks + (_bound(_STAMPING_API[mode], "MutatingAdmissionPolicy", _stamp()) if mode in _STAMPING_API else [])


def _stamp() -> Json:
    """An update that leaves the owner out, as `kubectl replace` does, gets it back."""
    owner = f"(oldObject == null ? {_SUBMITTER} : {_owner('oldObject')})"
    path = f"'/metadata/annotations/' + jsonpatch.escapeKey('{keys.OWNER}')"
    folder = "has(object.metadata.annotations) ? [] : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {}}]"
    patches = (folder, f"[JSONPatch{{op: 'add', path: {path}, value: {owner}}}]")
    lacks_one = f"{_is_queued('object')} && {_owner('object')} == '' && {owner} != ''"
    return {
        "reinvocationPolicy": "IfNeeded",
        "matchConditions": [{"name": "lacks-an-owner", "expression": lacks_one}],
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": patch}} for patch in patches],
    }


def _bound(version: str, kind: str, spec: Json, **binding: object) -> list[Json]:
    api, writes = f"admissionregistration.k8s.io/{version}", {"apiVersions": ["*"], "operations": ["CREATE", "UPDATE"]}
    scope = {"resourceRules": [resources | writes for resources in by_group(JOB_KINDS)]}
    return [
        document(api, kind, _NAME, spec={"failurePolicy": "Fail", "matchConstraints": scope} | spec),
        document(api, f"{kind}Binding", _NAME, spec={"policyName": _NAME} | binding),
    ]


def _owner(job: str) -> str:
    return f"{job}.metadata.?annotations[?'{keys.OWNER}'].orValue('')"


def _is_queued(job: str) -> str:
    """A Job with no queue label is none of our business."""
    return f"(request.kind.group != '{BATCH_JOB.group}' || {job}.metadata.?labels[?'{keys.QUEUE_NAME}'].hasValue())"
