"""What an import has to say: faults, which stop it, and notes on what it leaves behind."""

import re
from typing import NamedTuple

from trainshed.api import documents
from trainshed.api.errors import Cause, Invalid
from trainshed.api.model import Model
from trainshed.api.objects import Json
from trainshed.api.validation import validate

# Text that stands where a block belongs may be a password.
_STRAY_TEXT = re.compile(r'(?<=, not )"(?:[^"\\]|\\.)*["…](?=; (?:put the entries|write "key))')


class Refused(Exception):
    """A line for each fault, with its file, field and fix."""


class Imported(NamedTuple):
    objects: list[Json]
    notes: list[str]


class Report:
    def __init__(self, source: str) -> None:
        self.source = source
        self._faults: list[Cause] = []
        self._notes: list[Cause] = []
        self.spellings: dict[str, str] = {}
        """For a field that is checked under a newer name, the name that the file uses."""

    def aside(self) -> Report:
        """Another report on the same file."""
        other = Report(self.source)
        other.spellings = self.spellings
        return other

    def refuse(self, field: str, message: str) -> None:
        self._faults.append(Cause(field, message))

    def note(self, field: str, message: str) -> None:
        self._notes.append(Cause(field, message))

    def read[M: Model](self, model: type[M], block: Json, prefix: str = "", *, strict: bool = True) -> M | None:
        """The block as a model, or None if part of it has the wrong type. Unless `strict`, unknown keys get a note."""
        found = validate(model, block)
        on_unknown = self.refuse if strict else self.note
        for say, causes in ((on_unknown, found.unknown), (self.refuse, found.faults), (self.note, found.advice)):
            for field, message in causes:
                message = _STRAY_TEXT.sub("text", message).removesuffix(", or look up the fields with kubectl explain")
                say((prefix + field).rstrip(".: "), message)
        return found.value

    def refusal(self) -> Refused:
        return Refused("\n".join(self._lines(self._faults)))

    def settle(self) -> None:
        if self._faults:
            raise self.refusal()

    def notes(self) -> list[str]:
        return self._lines(self._notes)

    def finish(self, objects: list[Json]) -> Imported:
        """Check the objects as a server will, and write out their defaults."""
        self.settle()
        prepared = []
        for obj in objects:
            try:
                prepared.append(documents.prepare(documents.kind_of(obj), obj)[0])
            except Invalid as error:
                for cause in error.causes:
                    self.refuse(f"as {error.kind} {error.name}", str(cause))
        self.settle()
        return Imported(prepared, self.notes())

    def _lines(self, causes: list[Cause]) -> list[str]:
        return [f"{self.source}: {Cause(self._spelled(field), message)}" for field, message in dict.fromkeys(causes)]

    def _spelled(self, field: str) -> str:
        return next((old + field[len(new) :] for new, old in self.spellings.items() if field.startswith(new)), field)
