"""What reading a job or a runtime turns up."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from trainshed.api.errors import Cause, Invalid
from trainshed.api.objects import Json, name_of
from trainshed.jobs.gang import Dependency, Role

MAX_PODS = 10_000


class Findings:
    """Collects faults, so that one refusal names them all, and notes on what is accepted but not honoured."""

    def __init__(self, document: Json) -> None:
        self._document = document
        self.causes: list[Cause] = []
        self.notes: list[str] = []

    def refuse(self, field: str, message: str) -> None:
        self.causes.append(Cause(field, message))

    def note(self, field: str, message: str) -> None:
        self.notes.append(f"{field}: {message}")

    def whole_number(self, field: str, text: str | None, *, least: int, subject: str = "") -> int | None:
        """The number that a label or an annotation holds; None if it is absent or refused."""
        if text is None:
            return None
        if re.fullmatch("[0-9]{1,9}", text) and int(text) >= least:
            return int(text)
        self.refuse(field, f'{subject}must be a whole number from {least} to 999999999, not "{text}"')
        return None

    def invalid(self) -> Invalid:
        return Invalid(self._document["kind"], name_of(self._document), dict.fromkeys(self.causes))

    def settle(self) -> None:
        """Raise if anything was refused."""
        if self.causes:
            raise self.invalid()


def staffed(roles: Iterable[Role], findings: Findings) -> tuple[Role, ...]:
    """The roles that have pods. It raises if there are none or too many, so it comes before any work per pod."""
    roles = tuple(roles)
    total = sum(role.total for role in roles if role.count)
    field = max(roles, key=lambda role: role.total).count_field if roles else "spec"
    if total == 0:
        findings.refuse(field, "the job would have no pods and never end; ask for at least one")
    elif total > MAX_PODS:
        findings.refuse(field, f"the job would have {total:,} pods, and the limit is {MAX_PODS:,}; split it")
    findings.settle()
    empty = {role.name: role for role in roles if not role.count}

    @cache
    def waits_for(dependency: Dependency) -> frozenset[Dependency]:
        # Whoever waits for an empty role still waits for what that one would have waited for.
        role = empty.get(dependency.role)
        return frozenset().union(*map(waits_for, role.after)) if role else frozenset([dependency])

    return tuple(
        replace(role, after=tuple(sorted({real for written in role.after for real in waits_for(written)})))
        for role in roles
        if role.count
    )
