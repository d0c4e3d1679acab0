"""What every kind is made of: names, labels, quantities, metadata and conditions."""

import re
from datetime import datetime
from functools import lru_cache
from typing import Annotated, Literal

from msgspec import Meta

from trainshed.api import duration, quantity
from trainshed.api.errors import Cause
from trainshed.api.mismatches import shown
from trainshed.api.model import Faults, Model, Open, checked, distinct, matching, parsed_by, unparsable
from trainshed.api.objects import Json

INT32_MAX = 2**31 - 1
MIB = 2**20

Int32 = Annotated[int, Meta(ge=-(2**31), le=INT32_MAX)]
Count = Annotated[int, Meta(ge=0, le=INT32_MAX)]
Positive = Annotated[int, Meta(ge=1, le=INT32_MAX)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Quantity = str | int | float

_DNS_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
NAME = rf"{_DNS_LABEL}(?:\.{_DNS_LABEL})*"
NAME_RULE = 'lower-case letters, digits, "-" and ".", with a letter or digit at each end'
_WORD = r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_WORD_RULE = 'at most 63 letters, digits, "-", "_" and ".", with a letter or digit at each end'
_KEY = rf"(?:{NAME}/)?{_WORD}"
_KEY_RULE = f'{_WORD_RULE}, after an optional prefix such as "example.com/"'

DnsLabel = Annotated[
    str, matching(_DNS_LABEL, 'lower-case letters, digits and "-", with a letter or digit at each end', 63)
]
HostLabel = Annotated[
    str,
    matching(
        r"[a-z](?:[-a-z0-9]*[a-z0-9])?",
        'lower-case letters, digits and "-", starting with a letter and not ending with "-"',
        63,
    ),
]
Name = Annotated[str, matching(NAME, NAME_RULE, 253)]
LabelKey = Annotated[str, matching(_KEY, _KEY_RULE, 317)]
LabelValue = Annotated[str, matching(f"(?:{_WORD})?", _WORD_RULE)]
Text = Annotated[str, matching(r"[^\x00]*", "free of NUL characters, which no process can be given", MIB)]
Duration = Annotated[str, parsed_by(duration.parse)]


@lru_cache(maxsize=1024)
def _parse_time(text: str) -> None:
    if not re.fullmatch(r"[1-9]\d{3}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)", text):
        raise ValueError(f"{shown(text)} is not a time; write it like 2026-01-31T09:30:00Z")
    datetime.fromisoformat(text)


@lru_cache(maxsize=4096)
def _is_key(key: str) -> bool:
    return len(key.rpartition("/")[0]) <= 253 and re.fullmatch(_KEY, key) is not None


def key_faults(entries: Json) -> Faults:
    for key in entries:
        if not _is_key(key):
            yield Cause(f"[{key}]", f"the key must be {_KEY_RULE}")


def _annotation_faults(annotations: dict[str, str]) -> Faults:
    # Unlike a label's, an annotation's prefix may have capitals.
    yield from key_faults({key: None for key in annotations if not _is_key(key.lower())})
    if sum(len(key) + len(value) for key, value in annotations.items()) > MIB // 4:
        yield Cause("", "are larger than 256 KiB together; move the bulk to a ConfigMap")


def _amount_faults(amounts: dict[str, Quantity]) -> Faults:
    yield from key_faults(amounts)
    for resource, amount in amounts.items():
        yield from unparsable(f"[{resource}]", quantity.parse, amount, resource)


def exceeds(amount: Quantity, bound: Quantity, resource: str) -> bool:
    """False if either is no quantity, which is a fault that is reported by itself."""
    try:
        return quantity.parse(amount, resource) > quantity.parse(bound, resource)
    except ValueError:
        return False


Time = Annotated[str, parsed_by(_parse_time)]
Labels = Annotated[dict[str, LabelValue], checked(key_faults)]
Annotations = Annotated[dict[str, str], checked(_annotation_faults)]
Amounts = Annotated[dict[str, Quantity], checked(_amount_faults)]


class Reference(Model):
    name: Name


class Requirement(Model):
    key: LabelKey
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: list[str] | None = None

    def faults(self) -> Faults:
        if self.operator in ("In", "NotIn") and not self.values:
            yield Cause("values", f"is required with the operator {self.operator}; list at least one value")
        if self.operator in ("Exists", "DoesNotExist") and self.values:
            yield Cause("values", f"has no meaning with the operator {self.operator}; remove it, or use In or NotIn")


class LabelSelector(Model):
    match_labels: Labels | None = None
    match_expressions: list[Requirement] | None = None


class OwnerReference(Model):
    api_version: str
    kind: str
    name: str
    uid: Annotated[str, Meta(min_length=1)]
    controller: bool | None = None
    block_owner_deletion: bool | None = None


class TemplateMeta(Model):
    name: str | None = None
    generate_name: str | None = None
    namespace: str | None = None
    labels: Labels | None = None
    annotations: Annotations | None = None
    finalizers: list[LabelKey] | None = None
    creation_timestamp: Time | None = None


class ObjectMeta(TemplateMeta):
    name: Name | None = None
    generate_name: Annotated[str, Meta(max_length=248)] | None = None
    """Used when there is no name: the server adds five random characters to it."""
    namespace: DnsLabel | None = None
    uid: str | None = None
    resource_version: str | None = None
    generation: int | None = None
    deletion_timestamp: Time | None = None
    deletion_grace_period_seconds: int | None = None
    owner_references: list[OwnerReference] | None = None
    managed_fields: list[Json] | None = None
    self_link: str | None = None


class Condition(Open):
    type: Annotated[str, Meta(min_length=1, max_length=316)]
    status: Literal["True", "False", "Unknown"]
    reason: str | None = None
    message: str | None = None
    last_transition_time: Time | None = None


Conditions = Annotated[list[Condition], distinct("type")]


class Status(Open):
    conditions: Conditions | None = None


class Resource(Model, kw_only=True):
    api_version: str
    kind: str
    metadata: ObjectMeta

    @staticmethod
    def update_faults(new: Json, old: Json) -> Faults:
        """What may not change. Both documents are in the stored version."""
        return iter(())

    @staticmethod
    def status_faults(new: Json, old: Json) -> Faults:
        """Rules for a write to the status that need the spec, or the status before it."""
        return iter(())
