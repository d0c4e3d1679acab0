"""Placement rules. Here a job gets the queue that it names, or else its namespace's LocalQueue `default`."""

import re
from dataclasses import dataclass, field

from trainshed.api.objects import Json
from trainshed.importers.objects import DEFAULT
from trainshed.importers.report import Report
from trainshed.importers.yunikorn.config import RuleConfig
from trainshed.importers.yunikorn.tree import ROOT, Queue

_NAMESPACE = re.compile("[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_NAME_IT = "have these jobs name their queue, with --queue or the label kueue.x-k8s.io/queue-name"


@dataclass
class Routes:
    """Where jobs go that name no queue."""

    fallback: Queue | None = None
    by_namespace: dict[str, Queue] = field(default_factory=dict)


def read_routes(rules: list[Json], root: Queue, report: Report) -> Routes:
    queues = {queue.path: queue for queue in root.subtree()}
    routes = Routes()
    chains = [_chain(rule, f"placementrules[{index}]", report) for index, rule in enumerate(rules)]
    report.settle()
    for index, chain in enumerate(chains):
        _follow(chain, f"placementrules[{index}]", queues, routes, report)
    if chains and chains[0][0].name.lower() != "provided":
        report.note(
            "placementrules", "a job that names a queue gets it, whatever the rules say; check such jobs' labels"
        )
    if (named_default := queues.get(f"{ROOT}.{DEFAULT}")) and named_default.is_leaf:
        routes.fallback = routes.fallback or named_default
    # The server's own LocalQueue default/default cannot be pointed elsewhere.
    if (leaf := routes.by_namespace.pop(DEFAULT, None)) and leaf is not routes.fallback:
        report.note(f"queue {leaf.path}", f"does not get the jobs of the namespace {DEFAULT} by itself; {_NAME_IT}")
    return routes


def _chain(block: Json, at: str, report: Report) -> list[RuleConfig]:
    """A rule, then its parent, and so on."""
    rule = report.read(RuleConfig, block, f"{at}.")
    return [rule, *(_chain(rule.parent, f"{at}.parent", report) if rule.parent else ())] if rule else []


def _follow(chain: list[RuleConfig], at: str, queues: dict[str, Queue], routes: Routes, report: Report) -> None:
    rule, kind = chain[0], chain[0].name.lower()
    by_namespace = kind == "tag" and str(rule.value).lower() == "namespace"
    path = _fixed_path(chain if kind == "fixed" else chain[1:])
    if rule.create and not (kind == "fixed" and path in queues):
        report.note(f"{at}.create", "no queue is made on demand; list the queues in the file, and import it again")
    if any(link.filter.users or link.filter.groups for link in chain):
        report.note(at, f"is not carried over, because of its filter; {_NAME_IT}")
    elif path is None or not (by_namespace or kind in ("fixed", "provided")):
        report.note(at, f"is not carried over: only provided, fixed and the tag namespace are; {_NAME_IT}")
    elif path not in queues:
        if not any(link.create for link in chain):
            report.refuse(at, f"leads to {path}, which does not exist; add that queue")
    elif queues[path].is_leaf != (kind == "fixed"):
        needed = "a leaf" if kind == "fixed" else "a parent"
        report.refuse(at, f"leads to {path}, which is not {needed} queue; name one that is")
    elif kind == "provided":
        if path != ROOT:
            report.note(f"{at}.parent", f"is not carried over; have jobs name the whole path, from {path}")
    elif routes.fallback is None and kind == "fixed":
        routes.fallback = queues[path]
    elif routes.fallback is None:
        for child in queues[path].children:
            if child.is_leaf and _NAMESPACE.fullmatch(namespace := child.path.removeprefix(f"{path}.")):
                routes.by_namespace.setdefault(namespace, child)


def _fixed_path(chain: list[RuleConfig]) -> str | None:
    """The queue that the rules give to every job alike, if they do."""
    if not chain:
        return ROOT
    if chain[0].name.lower() != "fixed":
        return None
    value = str(chain[0].value).lower()
    if value.partition(".")[0] == ROOT:
        return value
    return (above := _fixed_path(chain[1:])) and f"{above}.{value}"
