"""Finding a configuration in a file: by itself, or in the ConfigMap that holds it."""

import re
from typing import Any

from trainshed.api import manifests
from trainshed.api.manifests import ManifestError
from trainshed.api.objects import Json
from trainshed.importers.report import Refused, Report

# What YAML takes for an alias or a tag may be a password that lacks its quotes.
_ALIAS = re.compile(r"\*\S+ refers to no finished &\S+;")
_TAG = re.compile(r"the tag .+ means")


def read_configuration(data: bytes, name: str, report: Report) -> Json:
    """`name` is the file's usual name, and its key in a ConfigMap."""
    values = _parse(data, report.source)
    if len(values) == 1 and isinstance(values[0], dict) and "kind" not in values[0]:
        return values[0]
    listed = [item for value in values if isinstance(value, dict) for item in _items(value)]
    maps = [item["data"] for item in listed if isinstance(item.get("data"), dict) and name in item["data"]]
    if len(maps) != 1:
        found = f"has {len(maps)} ConfigMaps with a {name}" if maps else "is no configuration" if values else "is empty"
        raise Refused(f"{report.source} {found}; give one {name}, or one ConfigMap that has it under data")
    for key in maps[0]:
        if key != name:
            report.note(f"data[{key}]", "is not carried over: it sets up the other scheduler's own processes")
    text, inner = maps[0][name], f"{report.source}: data[{name}]"
    values = _parse(text.encode(), inner) if isinstance(text, str) else []
    if len(values) != 1 or not isinstance(values[0], dict):
        raise Refused(f'{inner}: must be the text of one configuration; write it below "{name}: |"')
    return values[0]


def _parse(data: bytes, source: str) -> list[Any]:
    try:
        return [value for _, value in manifests.values(data, source)]
    except ManifestError as error:
        message = _ALIAS.sub("an alias refers to no finished anchor;", _TAG.sub("a tag means", str(error)))
        raise Refused(message) from None


def _items(value: Json) -> list[Json]:
    items = value["items"] if isinstance(value.get("items"), list) else [value]
    return [item for item in items if isinstance(item, dict)]
