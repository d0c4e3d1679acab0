"""The language in which the kinds are described.

A field's type and constraints are checked by msgspec. A default other than None or an empty collection is written into
the stored document. A docstring under a field is its description in OpenAPI.
"""

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from msgspec import Meta, Struct

from trainshed.api.errors import Cause
from trainshed.api.objects import Json

Faults = Iterator[Cause]
"""Fields are named from the value being checked: `""` is that value, and `[2].name` is inside it."""


class Advice(Cause):
    """A warning: the document is accepted, but probably does not say what its author meant."""


class Model(Struct, rename="camel", forbid_unknown_fields=True):
    def faults(self) -> Faults:
        """Rules that span several fields."""
        return iter(())

    def stored(self, doc: Json) -> Json:
        """How this part is spelled in the store. `doc` is a private copy that has its defaults."""
        return doc


class Open(Model, forbid_unknown_fields=False):
    """Only the listed fields are checked. Any others are kept as they are."""


def matching(pattern: str, rule: str, max_length: int | None = None) -> Meta:
    """Text of a given form. `rule` says it in words, following "must be"."""
    return Meta(pattern=rf"^(?:{pattern})\Z", max_length=max_length, extra={"rule": rule})


def checked(check: Callable[[Any], Iterable[Cause]]) -> Meta:
    """A rule for a value that is already known to have the right type."""
    # msgspec merges the extras of nested annotations by key, so each check gets a key of its own.
    return Meta(extra={f"check {id(check)}": check})


def refused(message: str) -> Meta:
    """A field of the peer's that we know and do not support. Empty, it asks for nothing."""
    return checked(lambda value: [Cause("", message)] if value else [])


def parsed_by(parse: Callable[[Any], object]) -> Meta:
    return checked(lambda value: unparsable("", parse, value))


def unparsable(field: str, parse: Callable[..., object], *arguments: Any) -> Faults:
    try:
        parse(*arguments)
    except ValueError as error:
        yield Cause(field, str(error))


def distinct(attribute: str) -> Meta:
    """A list whose entries are told apart by one field."""
    first, *rest = attribute.split("_")
    field = first + "".join(word.title() for word in rest)
    return checked(lambda entries: repeats((f"[{i}].{field}", getattr(e, attribute)) for i, e in enumerate(entries)))


def repeats(values: Iterable[tuple[str, str]]) -> Faults:
    """A fault for each (field, value) whose value has come before."""
    seen = set()
    for field, value in values:
        if value in seen:
            yield Cause(field, f'"{value}" is already listed; rename or remove one of the two')
        seen.add(value)


def nearest(word: str, known: Iterable[str]) -> str | None:
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(word.lower()[:100], by_lower_case, n=1, cutoff=0.65)
    return by_lower_case[close[0]] if close else None


def either(choices: Sequence[str]) -> str:
    return f"{', '.join(choices[:-1])} or {choices[-1]}" if len(choices) > 1 else choices[0]
