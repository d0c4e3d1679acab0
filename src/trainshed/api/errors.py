"""Refusals, in the shape of a Kubernetes `Status`."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class Cause(NamedTuple):
    """One fault in a document. The message says what is wrong and how to fix it."""

    field: str
    message: str

    def __str__(self) -> str:
        return f"{self.field}: {self.message}" if self.field else self.message


class ApiError(Exception):
    code = 500
    reason = "InternalError"

    def status(self) -> dict[str, Any]:
        return {
            "apiVersion": "v1",
            "kind": "Status",
            "metadata": {},
            "status": "Failure",
            "code": self.code,
            "reason": self.reason,
            "message": str(self),
        }


class BadRequest(ApiError):
    code, reason = 400, "BadRequest"


class Unauthorized(ApiError):
    code, reason = 401, "Unauthorized"


class Forbidden(ApiError):
    code, reason = 403, "Forbidden"


class NotFound(ApiError):
    code, reason = 404, "NotFound"


class AlreadyExists(ApiError):
    code, reason = 409, "AlreadyExists"


class Conflict(ApiError):
    code, reason = 409, "Conflict"


class Expired(ApiError):
    code, reason = 410, "Expired"


class Unavailable(ApiError):
    """No answer, or one that says to come back later. A write may or may not have happened."""

    code, reason = 503, "ServiceUnavailable"

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class StorageFailed(ApiError):
    code, reason = 507, "InsufficientStorage"


class Invalid(ApiError):
    code, reason = 422, "Invalid"

    def __init__(self, kind: str, name: str, causes: Iterable[Cause]) -> None:
        self.kind, self.name, self.causes = kind, name, tuple(causes)
        super().__init__(f'{kind} "{name}" is invalid: ' + "; ".join(map(str, self.causes)))

    def status(self) -> dict[str, Any]:
        causes = [{"reason": "FieldValueInvalid", "field": c.field, "message": c.message} for c in self.causes]
        return super().status() | {"details": {"kind": self.kind, "name": self.name, "causes": causes}}
