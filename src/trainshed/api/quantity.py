"""Kubernetes quantities (`500m`, `16Gi`, `1e3`) as integers: millicores for cpu, whole units for the rest."""

import math
import re
from decimal import Decimal
from functools import lru_cache

LARGEST = 2**63 - 1

_DECIMAL = {"E": 10**18, "P": 10**15, "T": 10**12, "G": 10**9, "M": 10**6, "k": 10**3}
_BINARY = {"Ei": 2**60, "Pi": 2**50, "Ti": 2**40, "Gi": 2**30, "Mi": 2**20, "Ki": 2**10}
_FRACTIONS = {"n": Decimal("1e-9"), "u": Decimal("1e-6"), "m": Decimal("1e-3")}
_SCALES: dict[str, Decimal | int] = {"": 1, **_FRACTIONS, **_DECIMAL, **_BINARY}
_QUANTITY = re.compile(r"([+-]?(?:\d{1,40}(?:\.\d{0,40})?|\.\d{1,40})(?:[eE][+-]?\d{1,3}\Z)?)( *[A-Za-z]*)", re.ASCII)


def number(value: str | int | float) -> Decimal:
    """The exact value of a quantity that need not be whole, such as a fair-sharing weight."""
    match = _QUANTITY.fullmatch(str(value))
    if match is None:
        raise ValueError(f"{value!r} is not a quantity; write a number with an optional unit, as in 2, 500m or 16Gi")
    digits, unit = match.groups()
    if unit not in _SCALES:
        meant = unit.strip()[:1].upper() + "i"
        fix = f"write {digits}{meant}" if meant in _BINARY else "use m, k, M, G, T, Ki, Mi, Gi or Ti, or none"
        raise ValueError(f"{value!r} has an unknown unit; {fix}")
    amount = Decimal(digits) * _SCALES[unit]
    if amount < 0:
        raise ValueError(f"{value} is negative; use 0 or more")
    return amount


@lru_cache(maxsize=4096, typed=True)
def parse(value: str | int | float, resource: str) -> int:
    exact = number(value) * (1000 if resource == "cpu" else 1)
    if exact > LARGEST:
        raise ValueError(f"{value} is too large; use at most {render(LARGEST, resource)}")
    amount = math.ceil(exact)
    if amount != exact and is_device(resource):
        raise ValueError(f"{resource} cannot be split; use a whole number, such as {amount}, in place of {value}")
    return amount


@lru_cache(maxsize=4096)
def render(amount: int, resource: str) -> str:
    """The shortest exact spelling, as Kubernetes prints it."""
    if resource == "cpu":
        if amount % 1000:
            return f"{amount}m"
        amount //= 1000
    units = _BINARY | _DECIMAL if is_bytes(resource) else _DECIMAL
    spellings = [f"{amount // scale}{unit}" for unit, scale in units.items() if amount % scale == 0]
    return min([*spellings, str(amount)], key=len)


def is_device(resource: str) -> bool:
    """Whether this is what Kubernetes calls an extended resource, which comes only in whole units."""
    return "/" in resource and "kubernetes.io/" not in resource


def is_bytes(resource: str) -> bool:
    return resource in ("memory", "storage", "ephemeral-storage") or resource.startswith("hugepages-")
