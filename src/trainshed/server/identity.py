"""Who is calling: the Unix socket says so by itself, and over TCP a bearer token does."""

import hmac
import os
import secrets
import socket
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from aiohttp import web

from trainshed import accounts
from trainshed.api import submission
from trainshed.api.errors import Forbidden, Unauthorized
from trainshed.api.kinds import SECRET
from trainshed.api.objects import Json, owner_of, with_metadata
from trainshed.cluster.store import Store


@dataclass(frozen=True)
class User:
    name: str
    uid: int
    admin: bool
    groups: frozenset[str] = frozenset()


USER = web.RequestKey("user", User)


class Identities:
    """A system server serves every account of the machine. Any other serves the user who started it alone."""

    def __init__(self, store: Store, *, system: bool = False, admin_group: str | None = None) -> None:
        self._store, self._system, self._admin_group = store, system, admin_group
        self.owner = User(accounts.user_name(os.geteuid()), os.geteuid(), admin=True)
        self._open: defaultdict[str, dict[int, web.Request]] = defaultdict(dict)

    def user(self, name: str) -> User | None:
        """None if this server does not serve anyone of that name."""
        if not self._system:
            return self.owner if name == self.owner.name else None
        if (account := accounts.find(name)) is None:
            return None
        groups = frozenset(account.groups.values())
        return User(name, account.uid, account.uid == 0 or self._admin_group in groups, groups)

    def is_admin(self, name: str) -> bool:
        user = self.user(name)
        return user is not None and user.admin

    @contextmanager
    def identified(self, request: web.Request) -> Iterator[User]:
        connection = request.get_extra_info("socket")
        if connection is not None and connection.family == socket.AF_UNIX:
            yield self._peer(connection)
        else:
            with self.revocable(user := self._bearer(bearer_token(request)), request):
                yield user

    @contextmanager
    def revocable(self, user: User, request: web.Request) -> Iterator[None]:
        """The request is cut off if the user's token is revoked while it lasts."""
        self._open[user.name][id(request)] = request
        try:
            yield
        finally:
            del self._open[user.name][id(request)]

    def token_of(self, name: str) -> bytes:
        """Empty if the user has none."""
        return submission.field(self._profile(name) or {}, "token")

    def issue_token(self, user: User, path: bytes | None = None) -> str:
        """The user's token. Their PATH is kept beside it, for the jobs that they send with that token."""
        old = self._profile(user.name)
        token = self.token_of(user.name)
        token = token or f"{submission.profile_name(user.name)}.{secrets.token_urlsafe(32)}".encode()
        profile = submission.profile(user.name, token, path)
        if old:
            profile["data"] = old["data"] | profile["data"]
            self._store.replace(SECRET, with_metadata(old | profile, **old["metadata"]))
        else:
            self._store.insert(SECRET, profile)
        return token.decode()

    def revoke_token(self, name: str) -> bool:
        """Returns whether there was one. The PATH stays, for the jobs that have yet to start."""
        profile = self._profile(name)
        if profile is None or not submission.field(profile, "token"):
            return False
        self._store.replace(SECRET, profile | {"data": profile["data"] | {"token": ""}})
        for request in self._open[name].values():
            if request.transport:
                request.transport.abort()
        return True

    def _peer(self, connection: socket.socket) -> User:
        _, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if not self._system:
            if uid not in (self.owner.uid, 0):
                raise Forbidden(f"this server serves {self.owner.name} alone")
            return self.owner
        user = self.user(accounts.user_name(uid))
        if user is None or user.uid != uid:
            raise Forbidden(f"uid {uid} has no account on this machine, so no job could run as it")
        return user

    def _bearer(self, token: bytes) -> User:
        name, _, secret = token.partition(b".")
        profile = self._store.get(SECRET, os.fsdecode(name), submission.PROFILES) if secret else None
        is_right = profile is not None and hmac.compare_digest(token, submission.field(profile, "token"))
        if profile and is_right and (user := self.user(owner_of(profile))):
            return user
        raise Unauthorized("the token is missing, wrong or revoked; get one with `trainshed kubeconfig`")

    def _profile(self, name: str) -> Json | None:
        return self._store.get(SECRET, submission.profile_name(name), submission.PROFILES)


def bearer_token(request: web.Request) -> bytes:
    return os.fsencode(request.headers.get("Authorization", "").removeprefix("Bearer "))
