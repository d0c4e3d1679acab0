"""Who is calling: the Unix socket says so by itself, and over TCP a bearer token does."""

import hmac
import os
import pwd
import secrets
import socket
import struct
from dataclasses import dataclass

from aiohttp import web

from trainshed.api import submission
from trainshed.api.errors import Forbidden, Unauthorized
from trainshed.api.kinds import SECRET
from trainshed.api.objects import with_metadata
from trainshed.cluster.store import Store


@dataclass(frozen=True)
class User:
    name: str
    uid: int
    admin: bool


USER = web.RequestKey("user", User)


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # Containers often run under a uid that has no entry.
        return str(uid)


class Identities:
    """The server serves the user who started it, and nobody else."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.owner = User(user_name(os.geteuid()), os.geteuid(), admin=True)

    def identify(self, request: web.Request) -> User:
        connection = request.get_extra_info("socket")
        if connection is not None and connection.family == socket.AF_UNIX:
            _, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if uid not in (self.owner.uid, 0):
                raise Forbidden(f"this server serves {self.owner.name} alone")
        else:
            token = self._token(self.owner)
            if not token or not hmac.compare_digest(bearer_token(request), token):
                raise Unauthorized("the token is missing or wrong; get one with `trainshed kubeconfig`")
        return self.owner

    def issue_token(self, user: User, path: bytes) -> str:
        """The user's token. Their PATH is kept beside it, for the jobs that they send with that token."""
        token = self._token(user) or secrets.token_urlsafe(32).encode()
        profile = submission.profile(user.name, token, path)
        old = self._store.get(SECRET, submission.profile_name(user.name), submission.PROFILES)
        if old:
            self._store.replace(SECRET, with_metadata(old | profile, **old["metadata"]))
        else:
            self._store.insert(SECRET, profile)
        return token.decode()

    def _token(self, user: User) -> bytes:
        profile = self._store.get(SECRET, submission.profile_name(user.name), submission.PROFILES)
        return submission.field(profile, "token") if profile else b""


def bearer_token(request: web.Request) -> bytes:
    return os.fsencode(request.headers.get("Authorization", "").removeprefix("Bearer "))
