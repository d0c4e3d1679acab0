"""Label and field selectors, as objects and as the text of a query."""

import re
from collections.abc import Callable, Mapping

from trainshed.api import kinds
from trainshed.api.errors import BadRequest
from trainshed.api.objects import Json, dig

_KEY = r"[A-Za-z0-9][\w./-]*"
_TERM = re.compile(
    rf"(?P<absent>!)\s*(?P<missing>{_KEY})"
    rf"|(?P<key>{_KEY})(?:\s*(?P<sign>==?|!=|<|>)\s*(?P<value>[\w.-]*)"
    r"|\s+(?P<word>in|notin)\s*\((?P<set>[\w.,\s-]*)\))?",
    re.ASCII,
)
_OPERATORS = {"=": "In", "==": "In", "in": "In", "!=": "NotIn", "notin": "NotIn", ">": "Gt", "<": "Lt", None: "Exists"}
_COMMA_OUTSIDE_A_SET = re.compile(r",(?![^()]*\))")
_INTEGER = re.compile(r"-?\d{1,19}", re.ASCII)

_INVOLVED = ("kind", "namespace", "name", "uid", "apiVersion", "resourceVersion", "fieldPath")
_FIELDS = {
    kinds.EVENT: (*(f"involvedObject.{field}" for field in _INVOLVED), "reason", "reportingComponent", "type"),
    kinds.NAMESPACE: ("status.phase",),
    kinds.NODE: ("spec.unschedulable",),
    kinds.POD: ("spec.nodeName", "spec.restartPolicy", "spec.schedulerName", "spec.serviceAccountName", "status.phase"),
    kinds.SECRET: ("type",),
    kinds.WORKLOAD: ("spec.queueName", "status.admission.clusterQueue"),
}


def matches(label_selector: Json, labels: Mapping[str, str]) -> bool:
    """`{}` matches everything. The terms of a node affinity, with their `Gt` and `Lt`, work too."""
    return all(labels.get(key) == value for key, value in (label_selector.get("matchLabels") or {}).items()) and all(
        _holds(expression, labels) for expression in label_selector.get("matchExpressions") or ()
    )


def parse_labels(text: str) -> Callable[[Mapping[str, str]], bool]:
    terms = _COMMA_OUTSIDE_A_SET.split(text) if text.strip() else []
    selector = {"matchExpressions": [_expression(term.strip()) for term in terms]}
    return lambda labels: matches(selector, labels)


def parse_fields(kind: kinds.Kind, text: str) -> Callable[[Json], bool]:
    supported = ("metadata.name", "metadata.namespace", *_FIELDS.get(kind, ()))
    tests = []
    for term in filter(None, text.split(",")):
        match = re.fullmatch(r"\s*([\w.]+)\s*(!=|==?)(.*)", term)
        if match is None:
            raise BadRequest(f"cannot read {term!r} in the field selector; write field=value or field!=value")
        field, sign, value = match.groups()
        if field not in supported:
            raise BadRequest(f"field label not supported: {field}; {kind.plural} have {', '.join(supported)}")
        tests.append((field, value.strip(), sign != "!="))
    return lambda obj: all((_field_text(obj, field) == value) == wanted for field, value, wanted in tests)


def _field_text(obj: Json, field: str) -> str:
    value = dig(obj, *field.split("."), default=False if field == "spec.unschedulable" else "")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _expression(term: str) -> Json:
    match = _TERM.fullmatch(term)
    if match is None or (match["sign"] in ("<", ">") and not _INTEGER.fullmatch(match["value"])):
        raise BadRequest(
            f"cannot read {term!r} in the label selector; write key=value, key!=value, key in (a, b), key or !key"
        )
    if match["absent"]:
        return {"key": match["missing"], "operator": "DoesNotExist"}
    values = [value.strip() for value in match["set"].split(",")] if match["word"] else [match["value"]]
    return {"key": match["key"], "operator": _OPERATORS[match["sign"] or match["word"]], "values": values}


def _holds(expression: Json, labels: Mapping[str, str]) -> bool:
    operator: str = expression["operator"]
    value, values = labels.get(expression["key"]), expression.get("values") or ()
    if operator in ("In", "NotIn"):
        return (value is not None and value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    if value is None or not values or not (_INTEGER.fullmatch(value) and _INTEGER.fullmatch(values[0])):
        return False
    return int(value) > int(values[0]) if operator == "Gt" else int(value) < int(values[0])
