"""Reading manifests from YAML and JSON files, as people save them."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

Json = dict[str, Any]

SUFFIXES = (".yaml", ".yml", ".json")
DEEPEST = 100
MOST_VALUES = 1_000_000
"""In one document, with its aliases written out."""

_TAG = "tag:yaml.org,2002:"
# What YAML 1.1 reads as a number or a date, and Kubernetes or the person who typed it does not: 1:30, 2026-01-31.
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]*|0[0-7]+|0x[0-9a-fA-F]+)\Z")
_FLOAT = re.compile(r"[-+]?(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?\Z")
_MODES = ("mode", "defaultMode")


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
        return [manifest for file in files if file.is_file() for manifest in read(str(file))]
    except OSError as error:
        raise ManifestError(f"cannot read {path}: {error.strerror}") from error


def parse(data: bytes, source: str) -> list[Manifest]:
    found = [entry for line, value in values(data, source) for entry in _unlisted(value, f"{source}:{line}")]
    return [manifest for manifest in found if manifest.document]


def values(data: bytes, source: str) -> list[tuple[int, Any]]:
    """Each document that is not empty, with the line on which it starts."""
    try:
        # JSON is YAML too, but for the way in which it escapes rare characters.
        return [(1, _Builder().checked(json.loads(data, object_pairs_hook=_distinct, parse_constant=str)))]
    except (ValueError, RecursionError):
        pass
    try:
        return list(_Builder().documents(yaml.parse(data, yaml.CSafeLoader)))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        lines = data.splitlines()[line - 1 : line]
        hint = "; indent with spaces, not tabs" if lines and lines[0].lstrip(b" ").startswith(b"\t") else ""
        raise ManifestError(f"{source}:{line}: {error.problem}{hint}") from error
    except yaml.YAMLError as error:
        raise ManifestError(f"{source} is not UTF-8 text ({str(error).splitlines()[0]}); save it as that") from error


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
        raise ValueError("left for the YAML reader, which knows the line")
    return mapping


class _Builder:
    """Makes values from libyaml's events. PyYAML's own way takes duplicate keys, and any aliases and depth."""

    def __init__(self) -> None:
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._count = 0

    def checked(self, value: Any, depth: int = 0) -> Any:
        if depth > DEEPEST:
            raise ValueError("left for the YAML reader, which knows the line")
        for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            self.checked(part, depth + 1)
        return value

    def documents(self, events: Iterator[yaml.Event]) -> Iterator[tuple[int, Any]]:
        self._events = events
        for event in events:
            if isinstance(event, yaml.NodeEvent):
                self._anchors, self._count = {}, 0
                if (value := self._value(event, 0, "")) is not None:
                    yield _line(event) + 1, value

    def _value(self, event: yaml.Event, depth: int, key: str) -> Any:
        before = self._count
        self._count += 1
        if depth > DEEPEST or self._count > MOST_VALUES:
            raise _fault(event, f"more than {DEEPEST} levels or {MOST_VALUES:,} values; check the aliases")
        value: Any
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _fault(event, f"*{event.anchor} refers to no finished &{event.anchor}; put quotes around text")
            value, size = self._anchors[event.anchor]
            self._count += size
            return value
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event, key)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1, key) for item in self._until(yaml.SequenceEndEvent)]
        else:
            value = self._mapping(depth)
        if anchor := getattr(event, "anchor", None):
            self._anchors[anchor] = value, self._count - before
        return value

    def _until(self, end: type[yaml.Event]) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), end):
            yield event

    def _mapping(self, depth: int) -> Json:
        own: Json = {}
        merged: Json = {}
        for event in self._until(yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise _fault(event, "a key must be plain text; put quotes around text that starts with {, [ or *")
            if event.value in own:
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
        return float(text)
    return _WORDS.get(text, text)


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
