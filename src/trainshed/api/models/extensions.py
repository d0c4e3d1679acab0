"""The labels and annotations that users set to steer Trainshed."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated

import msgspec

from trainshed.api import duration, keys
from trainshed.api.errors import Cause
from trainshed.api.mismatches import shown
from trainshed.api.model import Advice, Faults, checked, either, nearest, unparsable
from trainshed.api.models.meta import INT32_MAX, Annotations, HostLabel, Labels, Name, ObjectMeta

Parsers = Mapping[str, Callable[[str], object]]

_PREFIX = "trainshed.dev/"


def _count(least: int) -> Callable[[str], None]:
    def parse(text: str) -> None:
        if not re.fullmatch(r"[0-9]{1,10}", text) or not least <= int(text) <= INT32_MAX:
            raise ValueError(f'{shown(text)} must be a whole number from {least} to {INT32_MAX}, as in "3"')

    return parse


def _word(*choices: str) -> Callable[[str], None]:
    def parse(text: str) -> None:
        if text not in choices:
            raise ValueError(f"must be {either(choices)}, not {shown(text)}")

    return parse


def _name(text: str) -> None:
    try:
        msgspec.convert(text, Name)
    except msgspec.ValidationError:
        raise ValueError(f'{shown(text)} must be a name: lower-case letters, digits, "-" and "."') from None


def _names(text: str) -> None:
    if text and not all(re.fullmatch(r"[^\s;:]+", name.strip()) for name in text.split(",")):
        raise ValueError(f'{shown(text)} must be names separated by commas, as in "ada,grace"')


def _weight(text: str) -> None:
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]{1,6})?", text) or not float(text):
        raise ValueError(f'{shown(text)} must be a number above 0 and below a million, as in "2" or "0.5"')


JOB_LABELS: Parsers = {
    **dict.fromkeys((keys.QUEUE_NAME, keys.PRIORITY_CLASS, keys.POOL, keys.GROUP), _name),
    keys.MAX_EXEC_TIME: _count(1),
}
_JOB_ANNOTATIONS: Parsers = {
    keys.GRACE: duration.parse,
    keys.RETRIES: _count(0),
    keys.WEIGHT: _weight,
    keys.MAX_SLOTS: _count(1),
    keys.CANCEL: _word("true"),
    keys.NUM_PROC_PER_NODE: _word("auto", "cpu", "gpu"),
    keys.MPI_VERSION: _word("v2beta1"),
}
_QUEUE_ANNOTATIONS: Parsers = {
    keys.MIN_RUN_TIME: duration.parse,
    keys.PREEMPTION_DELAY: duration.parse,
    keys.MAX_RUNNING_JOBS: _count(0),
    keys.MAX_JOBS_PER_USER: _count(0),
    keys.MAX_GPUS_PER_USER: _count(0),
    keys.USERS: _names,
    keys.GROUPS: _names,
    keys.PRIORITIES: _names,
}


def _annotation_faults(annotations: Mapping[str, str], own: Parsers, others: Parsers, other: str) -> Faults:
    for key, value in annotations.items():
        if key in own:
            yield from unparsable(f"[{key}]", own[key], value)
        elif key in others:
            yield Cause(f"[{key}]", f"has no effect here; put it on {other}")
        elif key in JOB_LABELS:
            yield Advice(f"[{key}]", "has no effect as an annotation; put it under a job's labels")
        elif key.startswith(_PREFIX) and key != keys.OWNER:
            close = nearest(key.removeprefix(_PREFIX), [known.removeprefix(_PREFIX) for known in own])
            fix = f'did you mean "{_PREFIX}{close}"?' if close else f"use {either(list(own))}"
            yield Cause(f"[{key}]", f"unknown annotation; {fix}")


def _label_faults(labels: Mapping[str, str]) -> Faults:
    for key, value in labels.items():
        if key in JOB_LABELS:
            yield from unparsable(f"[{key}]", JOB_LABELS[key], value)
        elif key in _JOB_ANNOTATIONS or key in _QUEUE_ANNOTATIONS:
            yield Cause(f"[{key}]", "has no effect as a label; put it under annotations")


_ON_A_JOB = checked(lambda given: _annotation_faults(given, _JOB_ANNOTATIONS, _QUEUE_ANNOTATIONS, "a ClusterQueue"))
_ON_A_QUEUE = checked(lambda given: _annotation_faults(given, _QUEUE_ANNOTATIONS, _JOB_ANNOTATIONS, "a job"))


class JobMeta(ObjectMeta):
    name: HostLabel | None = None
    labels: Annotated[Labels, checked(_label_faults)] | None = None
    annotations: Annotated[Annotations, _ON_A_JOB] | None = None


class QueueMeta(ObjectMeta):
    labels: Annotated[Labels, checked(_label_faults)] | None = None
    annotations: Annotated[Annotations, _ON_A_QUEUE] | None = None
