"""Durations as people write them: `90s`, `30m`, `1h30m`, `3d`."""

import re

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_NUMBER = r"\d{1,12}(?:\.\d{1,12})?"
_PART = re.compile(rf"({_NUMBER})(ms|[dhms])", re.ASCII)
_LONGEST = 2**31 - 1
"""Kubernetes keeps time limits as 32-bit seconds."""


def parse(text: str) -> float:
    if text == "0":
        return 0.0
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f"{text!r} has no unit; write {text}s for seconds, {text}m for minutes or {text}h for hours")
    if not text or _PART.sub("", text):
        raise ValueError(f"{text!r} is not a duration; write it like 90s, 30m, 1h30m or 3d")
    seconds = sum(float(count) * _SECONDS[unit] for count, unit in _PART.findall(text))
    if seconds > _LONGEST:
        raise ValueError(f"{text!r} is too long; use at most {_LONGEST // _SECONDS['d']}d")
    return seconds


def render(seconds: float) -> str:
    """To the nearest second, or in milliseconds below one."""
    if 0 < seconds < 1:
        return f"{round(seconds * 1000)}ms"
    left, text = max(round(seconds), 0), ""
    for unit in "dhms":
        count, left = divmod(left, int(_SECONDS[unit]))
        text += f"{count}{unit}" if count else ""
    return text or "0s"


def brief(seconds: float) -> str:
    """A length of time, in its two largest units."""
    whole = int(seconds)
    for big, small, size, part in (("d", "h", 86400, 3600), ("h", "m", 3600, 60), ("m", "s", 60, 1)):
        if whole >= size:
            return f"{whole // size}{big}{whole % size // part}{small}"
    return f"{max(whole, 0)}s"
