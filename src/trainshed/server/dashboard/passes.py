"""Signed notes that say who a browser belongs to. Nothing is stored, so they outlast a restart."""

import base64
import hmac
from collections.abc import Callable
from typing import Literal

Purpose = Literal["link", "session"]

LIFETIMES: dict[Purpose, int] = {"link": 600, "session": 30 * 86400}
ROOT = "/dashboard"


def issue(purpose: Purpose, user: str, key: bytes, now: float) -> str:
    name = base64.urlsafe_b64encode(user.encode()).decode().rstrip("=")
    claim = f"{name}.{int(now) + LIFETIMES[purpose]}"
    return f"{claim}.{signature(key, purpose, claim)}"


def link(url: str, user: str, key: bytes, now: float) -> str:
    return f"{url}{ROOT}/sign-in?pass={issue('link', user, key, now)}"


def holder(purpose: Purpose, text: str, key_of: Callable[[str], bytes], now: float) -> str | None:
    """Whose pass this is, or None if it is forged, expired or revoked. A user with an empty key has no passes."""
    try:
        name, expires, signed = text.split(".")
        user = base64.urlsafe_b64decode(name + "==").decode()
        key = key_of(user)
        is_good = key and now < int(expires) and same(signed, signature(key, purpose, f"{name}.{expires}"))
    except ValueError:
        return None
    return user if is_good else None


def signature(key: bytes, purpose: str, claim: str) -> str:
    return hmac.new(key, f"dashboard {purpose} {claim}".encode(), "sha256").hexdigest()


def same(given: str, expected: str) -> bool:
    return given.isascii() and hmac.compare_digest(given, expected)
