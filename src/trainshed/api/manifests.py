"""Reading manifests from YAML and JSON files, as people save them."""

import json
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

Json = dict[str, Any]

SUFFIXES = (".yaml", ".yml", ".json")
DEEPEST = 100
LARGEST = 16 * 2**20
"""Of one document with its aliases written out: its text, and `_VALUE_SIZE` for each value."""
_VALUE_SIZE = 16
MOST_ALIASED = 64 * 2**20
"""What the aliases of all of a file's documents may add to it."""

_TAG = "tag:yaml.org,2002:"
# What YAML 1.1 reads as a number or a date, and Kubernetes or the person who typed it does not: 1:30, 2026-01-31.
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]*|0[0-7]+|0x[0-9a-fA-F]+)\Z")
_FLOAT = re.compile(r"[-+]?(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?\Z")
_MODES = ("mode", "defaultMode")
# What libyaml's commonest complaints usually come down to.
_FIXES = {
    "could not find expected ':'": '; write "key: value", with a space after the colon',
    "did not find expected '-' indicator": "; check the indentation of this line",
    "did not find expected key": "; check the indentation of this line, and the quotes before it",
    "found unexpected end of stream": "; a quote further up is never closed",
    "mapping values are not allowed in this context": '; check the indentation, and quote text that has ": " in it',
}


class Manifest(NamedTuple):
    document: Json
    source: str
    """The file and line, for messages."""


class ManifestError(Exception):
    pass


def read(path: str) -> list[Manifest]:
    """From a file, from the manifests in a folder, or from standard input for `-`."""
    try:
        if path == "-":
            return parse(sys.stdin.buffer.read(), "standard input")
        if not Path(path).is_dir():
            return parse(Path(path).read_bytes(), path)
        files = sorted(f for f in Path(path).iterdir() if f.suffix.lower() in SUFFIXES and not f.name.startswith("."))
        return [manifest for file in files if file.is_file() or not file.exists() for manifest in read(str(file))]
    except OSError as error:
        raise ManifestError(f"cannot read {path}: {error.strerror}") from error


def parse(data: bytes, source: str) -> list[Manifest]:
    found = [entry for line, value in values(data, source) for entry in _unlisted(value, f"{source}:{line}")]
    return [manifest for manifest in found if manifest.document]


def values(data: bytes, source: str) -> list[tuple[int, Any]]:
    """Each document that is not empty, with the line on which it starts."""
    try:
        # JSON is YAML too, but for the way in which it escapes rare characters.
        value = json.loads(data, object_pairs_hook=_distinct, parse_constant=str, parse_float=_decimal)
        return [] if value is None else [(1, _storable(value))]
    except ValueError, RecursionError:
        pass  # The YAML reader finds the same fault, and knows its line.
    try:
        return list(_Builder(yaml.parse(data, yaml.CSafeLoader)).documents())
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = _fix(str(error.problem), data.splitlines()[max(line - 2, 0) : line])
        raise ManifestError(f"{source}:{line}: {error.problem}{fix}") from error
    except yaml.YAMLError as error:
        raise ManifestError(f"{source} is not UTF-8 text ({str(error).splitlines()[0]}); save it as that") from error


def _fix(problem: str, last_lines: list[bytes]) -> str:
    """What to do about one of libyaml's complaints. Our own already say."""
    if "; " in problem or not last_lines:
        return ""
    if last_lines[-1].lstrip(b" ").startswith(b"\t"):
        return "; indent with spaces, not tabs"
    if last_lines[-1].startswith(b"```"):
        return "; remove the ``` lines that came with it from Markdown"
    if any("\N{NO-BREAK SPACE}".encode() in line for line in last_lines):
        return "; this line or the one before has a no-break space, as web pages do, so type its spaces again"
    return _FIXES.get(problem, "")


def _unlisted(value: Any, source: str) -> Iterator[Manifest]:
    if isinstance(value, dict) and str(value.get("kind")).endswith("List") and "items" in value:
        value = value["items"] or []
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _unlisted(item, f"{source} (item {index + 1})")
    elif isinstance(value, dict):
        yield Manifest(value, source)
    else:
        raise ManifestError(f"{source}: a manifest is a mapping with apiVersion and kind, and this is not one")


def _distinct(pairs: list[tuple[str, Any]]) -> Json:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError("duplicate key")
    return mapping


def _storable(value: Any, depth: int = 0) -> Any:
    if depth > DEEPEST:
        raise ValueError("too deep")
    if isinstance(value, str):
        value.encode()  # An escape can spell half of a character.
    for part in [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ():
        _storable(part, depth + 1)
    return value


class _Anchored(NamedTuple):
    value: Any
    size: int
    height: int


class _Builder:
    """Makes values from libyaml's events. PyYAML's own way takes duplicate keys, and any aliases and depth."""

    def __init__(self, events: Iterator[yaml.Event]) -> None:
        self._events = events
        self._anchors: dict[str, _Anchored] = {}
        self._size = self._deepest = self._aliased = 0

    def documents(self) -> Iterator[tuple[int, Any]]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                self._anchors, self._size = {}, 0
                if (value := self._value(event, 0, "")) is not None:
                    yield _line(event) + 1, value

    def _value(self, event: yaml.Event, depth: int, key: str) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _fault(event, f"*{event.anchor} refers to no finished &{event.anchor}; put quotes around text")
            anchored = self._anchors[event.anchor]
            self._grow(event, anchored.size, depth + anchored.height)
            self._aliased += anchored.size
            if self._aliased > MOST_ALIASED:
                raise _fault(event, f"this file's aliases stand for over {MOST_ALIASED >> 20} MiB; split it")
            return anchored.value
        size, deepest, self._deepest = self._size, self._deepest, 0
        self._grow(event, _VALUE_SIZE + len(key) + len(getattr(event, "value", "")), depth)
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event, key)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1, "") for item in self._until(yaml.SequenceEndEvent)]
        else:
            value = self._mapping(depth)
        if anchor := getattr(event, "anchor", None):
            self._anchors[anchor] = _Anchored(value, self._size - size, self._deepest - depth)
        self._deepest = max(self._deepest, deepest)
        return value

    def _grow(self, event: yaml.Event, size: int, depth: int) -> None:
        self._size += size
        self._deepest = max(self._deepest, depth)
        if depth > DEEPEST:
            raise _fault(event, f"the document is nested more than {DEEPEST} levels deep; flatten it")
        if self._size > LARGEST:
            raise _fault(event, f"the document is over {LARGEST >> 20} MiB with its aliases written out; split it")

    def _until(self, end: type[yaml.Event]) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), end):
            yield event

    def _mapping(self, depth: int) -> Json:
        own: Json = {}
        merged: Json = {}
        for event in self._until(yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise _fault(event, "a key must be plain text; put quotes around text that starts with {, [ or *")
            if event.value in own or (event.value == "<<" and merged):
                raise _fault(event, f'"{event.value}" is given twice in one mapping; remove one of the two')
            value = self._value(next(self._events), depth + 1, event.value)
            if event.value != "<<" or event.style:
                own[event.value] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise _fault(event, "<< merges only mappings")
                merged = source | merged
        return merged | own


def _scalar(event: yaml.ScalarEvent, key: str) -> Any:
    text = event.value
    if event.tag not in (None, "!", f"{_TAG}str", f"{_TAG}int", f"{_TAG}float", f"{_TAG}bool", f"{_TAG}null"):
        raise _fault(event, f"the tag {event.tag} means nothing here; remove it, or put quotes around the text")
    if event.tag in ("!", f"{_TAG}str") or (event.style and not event.tag) or len(text) > 40:
        return text
    if _INTEGER.match(text):
        if not re.match(r"[-+]?0[0-9]", text):
            return int(text, 0)
        # A leading zero means octal, which is meant for a file's mode and a surprise anywhere else.
        return int(text, 8) if key in _MODES else text
    if _FLOAT.match(text):
        return _decimal(text)
    return _WORDS.get(text, text)


def _decimal(text: str) -> float | str:
    return number if math.isfinite(number := float(text)) else text


_WORDS: dict[str, bool | None] = {
    spelling: value
    for words, value in ((("true", "yes", "on"), True), (("false", "no", "off"), False), (("null", "~", ""), None))
    for word in words
    for spelling in (word, word.title(), word.upper())
}


def _line(event: yaml.Event) -> int:
    return event.start_mark.line if event.start_mark else 0


def _fault(event: yaml.Event, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=yaml.Mark("", 0, _line(event), 0, None, 0))
