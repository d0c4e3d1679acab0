"""Numbers, durations and times as traces and spreadsheets write them. Each raises ValueError with the fix."""

import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from itertools import product

from trainshed.api import duration

_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?", re.ASCII | re.IGNORECASE)
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([,.'\s])\d{3}(\1\d{3})*(?P<fraction>(?!\1)[.,]\d+)?")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)", re.ASCII)
_DAYS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%m/%d/%Y", "%d/%m/%Y", "%m/%d/%y", "%d/%m/%y", "%d.%m.%Y", "%d.%m.%y", "%d-%m-%Y"),
    *("%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
)
_HOURS = (" %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p", "")
_DATE_FORMATS = tuple(map("".join, product(_DAYS, _HOURS)))
_SERIAL_DAYS = range(36526, 73051)
"""The years 2000 to 2099, as spreadsheets count days."""


class CellError(ValueError):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def number(text: str, separator: str) -> float:
    """The file's `separator` says what a comma means: between commas, only a spreadsheet's thousands have one."""
    if grouped := _GROUPED.fullmatch(text):
        mark, fraction = grouped[1], grouped["fraction"]
        if fraction or grouped[2] or mark not in ",." or mark == separator:
            text = text.removesuffix(fraction or "").replace(mark, "") + (f".{fraction[1:]}" if fraction else "")
        elif mark == "," or separator == ";":
            raise ValueError(f"{text!r} may have thousands or decimals; save numbers without thousands separators")
    if not _PLAIN.fullmatch(plain := text.replace(",", ".")) or abs(Decimal(plain)) >= 2**63:
        raise ValueError(f"{text!r} is not a number")
    return float(plain)


def count(text: str, separator: str) -> int:
    value = number(text, separator)
    if value < 0 or not value.is_integer():
        raise ValueError(f"{text!r} must be a whole number, 0 or more")
    return int(value)


def seconds(text: str, separator: str) -> int:
    """From `5400`, `1h30m`, `01:30:00` or Slurm's `2-01:30:00`."""
    if clock := _CLOCK.fullmatch(text):
        value = sum(float(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    elif text[-1].isalpha() or ":" in text:
        value = duration.parse(text.replace(" ", ""))
    else:
        value = number(text, separator)
    if not 0 <= value < 2**31:
        raise ValueError(f"{text!r} must be from 0 seconds to 68 years")
    return round(value)


def times(texts: Mapping[int, str], separator: str, per_second: int = 1) -> list[int]:
    """A whole column, by line, because one date can be ambiguous where a column is not. Dates count from the first."""
    first = next(iter(texts.values()))
    if not re.search(r"\d[-/:]\w|[A-Za-z]{3}|^\d\d?\.\d\d?\.\d\d(\d\d)?(\s|$)", first):
        offsets = _each(texts, lambda text: _offset(text, separator) / per_second)
        if all(int(value) in _SERIAL_DAYS for value in offsets) and not all(map(float.is_integer, offsets)):
            fix = "format the column as dates, or write whole seconds"
            raise CellError(next(iter(texts)), f"{first!r} looks like a spreadsheet's number for a date; {fix}")
        return list(map(round, offsets))
    stamps = _each(texts, _iso) if re.match(r"\d{4}-\d\d-\d\d", first) else _local_dates(texts)
    origin = min(stamps)
    return [round(stamp - origin) for stamp in stamps]


def _each(texts: Mapping[int, str], parse: Callable[[str], float]) -> list[float]:
    values = []
    for line, text in texts.items():
        try:
            values.append(parse(text))
        except ValueError as error:
            raise CellError(line, str(error)) from error
    return values


def _offset(text: str, separator: str) -> float:
    if (value := number(text, separator)) < 0:
        raise ValueError(f"{text!r} is negative; count seconds from the first submission or earlier")
    return value


def _stamp(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _iso(text: str) -> float:
    try:
        return _stamp(datetime.fromisoformat(re.sub(r" (?=\d:)", " 0", text)))
    except ValueError:
        raise ValueError(f"{text!r} is not a date; write it like 2026-01-31 14:30:00") from None


def _local_dates(texts: Mapping[int, str]) -> list[float]:
    readings: dict[str, list[float]] = {form: [] for form in _DATE_FORMATS}
    for line, text in texts.items():
        for form in list(readings):
            try:
                readings[form].append(_stamp(datetime.strptime(text, form)))
            except ValueError:
                del readings[form]
        if not readings:
            raise CellError(line, f"{text!r} is not a time; write seconds, or every date like 2026-01-31 14:30:00")
    one, *others = readings.values()
    for other in others:
        for (line, text), a, b in zip(texts.items(), one, other, strict=True):
            if a - one[0] != b - other[0]:
                raise CellError(line, f"{text!r} may have the day or the month first; save dates like 2026-01-31")
    return one
