"""The Secrets in which a submitter's environment and folder reach the embedded node."""

import base64
import os
from typing import NamedTuple

from trainshed.api import keys
from trainshed.api.objects import Json, annotations_of, namespace_of, reference_to, uid_of

PROFILES = "trainshed-system"
"""The namespace of each user's profile, which stands in for a submission when kubectl or the SDK sends a job."""


class Submission(NamedTuple):
    environment: dict[str, str]
    folder: str
    in_folder: bool
    """Whether the job runs in that folder. Otherwise it only anchors a relative `workingDir`."""
    umask: int


def capture(*, in_folder: bool) -> dict[str, str]:
    """This process's surroundings, as a Secret's `data`. Bytes that are not UTF-8 survive."""
    umask = os.umask(0)
    os.umask(umask)
    return _encoded(
        environment=b"\0".join(name + b"=" + value for name, value in os.environb.items()),
        folder=os.getcwdb(),
        inFolder=b"true" if in_folder else b"",
        umask=b"%o" % umask,
    )


def read(secret: Json) -> Submission:
    entries = (entry.partition("=") for entry in os.fsdecode(field(secret, "environment")).split("\0") if entry)
    environment = {name: value for name, _, value in entries}
    umask = int(field(secret, "umask") or b"22", 8)
    return Submission(environment, os.fsdecode(field(secret, "folder")), bool(field(secret, "inFolder")), umask)


def field(secret: Json, key: str) -> bytes:
    return base64.b64decode(secret.get("data", {}).get(key, ""))


def secret_name(job_uid: str) -> str:
    return f"submission-{job_uid}"


def secret(job: Json, data: dict[str, str]) -> Json:
    metadata = {
        "name": secret_name(uid_of(job)),
        "namespace": namespace_of(job),
        "ownerReferences": [reference_to(job)],
    }
    return _secret(metadata, annotations_of(job)[keys.OWNER], data)


def profile_name(user: str) -> str:
    return f"profile-{user.encode().hex()}"


def profile(user: str, token: bytes, path: bytes | None) -> Json:
    metadata = {"name": profile_name(user), "namespace": PROFILES}
    return _secret(metadata, user, _encoded(token=token) | (_encoded(environment=b"PATH=" + path) if path else {}))


def _secret(metadata: Json, owner: str, data: dict[str, str]) -> Json:
    metadata = metadata | {"annotations": {keys.OWNER: owner}}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": "Opaque", "data": data}


def _encoded(**fields: bytes) -> dict[str, str]:
    return {key: base64.b64encode(value).decode() for key, value in fields.items()}
