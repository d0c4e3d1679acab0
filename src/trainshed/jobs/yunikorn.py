"""YuniKorn's gang annotations. The gang comes from the job itself, so they are checked, and only Hard has an effect."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from trainshed.api import pods, quantity
from trainshed.api.objects import annotations_of, labels_of
from trainshed.jobs.findings import Findings
from trainshed.jobs.gang import Gang, Role

GROUP = "yunikorn.apache.org/task-group-name"
GROUPS = "yunikorn.apache.org/task-groups"
PARAMETERS = "yunikorn.apache.org/schedulingPolicyParameters"
QUEUE = "yunikorn.apache.org/queue"
TIMEOUT, STYLE = "placeholderTimeoutInSeconds", "gangSchedulingStyle"
DEFAULT_TIMEOUT = 900


class _TaskGroup(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    min_member: Annotated[int, msgspec.Meta(gt=0)]
    min_resource: dict[str, str | int | float]
    # These shape YuniKorn's placeholders, and we make none.
    node_selector: Any = None
    tolerations: Any = None
    affinity: Any = None
    topology_spread_constraints: Any = None
    labels: Any = None
    annotations: Any = None


def start_timeout(gang: Gang, findings: Findings) -> int | None:
    """Check the annotations. Under the Hard style, the seconds after which a gang that has not started fails."""
    _note_queue(gang, findings)
    groups = _task_groups(gang, findings)
    if groups is not None:
        _check_members(gang, groups, findings)
    source, text = _agreed(gang, PARAMETERS, findings) or (gang.roles[0], "")
    field = _field(source, PARAMETERS)
    timeout = _hard_timeout(text, field, findings)
    if not groups:
        if text:
            findings.note(field, f"has no effect without {GROUPS}")
        return None
    if timeout is None:
        findings.note(field, "under the Soft style the gang waits whole and holds nothing; pods never start one by one")
    return timeout


def _field(role: Role, key: str) -> str:
    return f"{role.template_field}.metadata.annotations[{key}]"


def _note_queue(gang: Gang, findings: Findings) -> None:
    for role in gang.roles:
        labels = labels_of(role.template)
        queue = labels.get(QUEUE) or annotations_of(role.template).get(QUEUE)
        if role.template["spec"].get("schedulerName") == "yunikorn":
            queue = queue or labels.get("queue")
        if queue:
            message = f'YuniKorn\'s queue "{queue}" is not read; the job goes to the queue "{gang.queue}"'
            findings.note(f"{role.template_field}.metadata", message)
            return


def _agreed(gang: Gang, key: str, findings: Findings) -> tuple[Role, str] | None:
    """YuniKorn reads whichever pod it sees first, so roles that disagree have no one meaning."""
    found = [(role, text) for role in gang.roles if (text := annotations_of(role.template).get(key)) is not None]
    for role, text in found[1:]:
        if "".join(text.split()) != "".join(found[0][1].split()):
            findings.refuse(_field(role, key), f"differs from that of {found[0][0].name}; give every role the same")
    return found[0] if found else None


def _task_groups(gang: Gang, findings: Findings) -> dict[str, _TaskGroup] | None:
    """By name; None if they cannot be read."""
    role, text = _agreed(gang, GROUPS, findings) or (gang.roles[0], "[]")
    try:
        listed = msgspec.json.decode(text, type=list[_TaskGroup])
        for group in listed:
            _amounts(group)
        groups = {group.name: group for group in listed}
        if len(groups) < len(listed):
            raise ValueError("two groups have the same name")
    except (msgspec.DecodeError, ValueError) as error:
        shape = "a JSON list of groups, each with name, minMember and minResource"
        findings.refuse(_field(role, GROUPS), f"must be {shape}: {error}")
        return None
    return groups


def _amounts(group: _TaskGroup) -> dict[str, int]:
    if "pods" in group.min_resource or {"cpu", "vcore"} <= group.min_resource.keys():
        raise ValueError(f"the minResource of {group.name} may hold neither pods, nor both cpu and vcore")
    named = {"cpu" if resource == "vcore" else resource: value for resource, value in group.min_resource.items()}
    amounts = {resource: quantity.parse(value, resource) for resource, value in named.items()}
    if any(amount < 0 for amount in amounts.values()):
        raise ValueError(f"the minResource of {group.name} is negative")
    return amounts


def _check_members(gang: Gang, groups: Mapping[str, _TaskGroup], findings: Findings) -> None:
    members = Counter[str]()
    for role in gang.roles:
        name = annotations_of(role.template).get(GROUP)
        if name is None:
            continue
        if name not in groups:
            findings.refuse(_field(role, GROUP), f'"{name}" is not among the groups in {GROUPS}; add it there')
            continue
        members[name] += role.count
        if _amounts(groups[name]) != pods.requests(role.template["spec"]):
            message = f'the minResource of "{name}" is not what the pods request; their requests are used'
            findings.note(_field(role, GROUPS), message)
    for name, group in groups.items():
        field = _field(next(role for role in gang.roles if GROUPS in annotations_of(role.template)), GROUPS)
        sizes = f'"{name}" has minMember {group.min_member} and {members[name]} pods'
        if group.min_member > members[name]:
            findings.refuse(field, f"{sizes}, so it could never be complete; lower minMember, or name it in {GROUP}")
        elif group.min_member < members[name]:
            findings.note(field, f"{sizes}; the job's own size counts, not minMember")


def _hard_timeout(text: str, field: str, findings: Findings) -> int | None:
    parameters = {key: value for key, _, value in (word.partition("=") for word in text.split())}
    for unknown in sorted(parameters.keys() - {TIMEOUT, STYLE}):
        findings.refuse(field, f'"{unknown}" is not a parameter; there are {TIMEOUT} and {STYLE}')
    style = parameters.get(STYLE, "Soft")
    if style not in ("Soft", "Hard"):
        findings.refuse(field, f'{STYLE} must be Soft or Hard, not "{style}"')
    timeout = findings.whole_number(field, parameters.get(TIMEOUT), least=1, subject=f"{TIMEOUT} ")
    return (timeout or DEFAULT_TIMEOUT) if style == "Hard" else None
