"""The SQLite file: its format, and the checks that keep a newer or damaged one from being used or replaced."""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import msgspec

from trainshed.api.errors import StorageFailed
from trainshed.api.kinds import BY_NAME
from trainshed.api.objects import Json
from trainshed.cluster.interface import Key
from trainshed.home import unwritable

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"Tshd")

_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)
"""Even opening the store writes a little beside it."""

_SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE objects (kind TEXT, namespace TEXT, name TEXT, body BLOB NOT NULL, PRIMARY KEY (kind, namespace, name));
CREATE TABLE counter (version INTEGER NOT NULL);
INSERT INTO counter VALUES (0);
PRAGMA journal_mode = WAL;
"""


class UnusableStore(Exception):
    """The store cannot be opened as it is. It has not been changed."""


class Database:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if not path.exists():
                _create(path)
            # Closing a writable connection folds the log into the file, so look through a read-only one first.
            with closing(_reader(path)) as reader:
                self._check(reader)
            self._connection = sqlite3.connect(path, check_same_thread=False)
            self._connection.execute("PRAGMA synchronous = FULL")
            self.version: int = self._connection.execute("SELECT version FROM counter").fetchone()[0]
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) in _NO_ROOM:
                raise StorageFailed(unwritable(path.parent, error)) from error
            raise self._damaged(error) from error

    def _check(self, reader: sqlite3.Connection) -> None:
        def pragma(name: str) -> int | str:
            value: int | str = reader.execute(f"PRAGMA {name}").fetchone()[0]
            return value

        if pragma("application_id") != APPLICATION_ID:
            raise self._damaged("it is not a Trainshed store")
        if (found := pragma("user_version")) != FORMAT:
            raise UnusableStore(
                f"{self.path} has store format {found}, and this Trainshed reads format {FORMAT}. "
                "A newer Trainshed wrote it: upgrade, or set TRAINSHED_HOME to another folder."
            )
        if (verdict := pragma("quick_check")) != "ok":
            raise self._damaged(verdict)

    def _damaged(self, cause: object) -> UnusableStore:
        return UnusableStore(
            f"{self.path} is damaged ({cause}) and has been left as it is. "
            "Restore it from a backup, or set TRAINSHED_HOME to another folder to start afresh."
        )

    def load(self) -> Iterator[tuple[Key, Json]]:
        """Every object, oldest first."""
        try:
            rows = self._connection.execute("SELECT kind, namespace, name, body FROM objects ORDER BY rowid")
            for kind, namespace, name, body in rows:
                yield Key(BY_NAME[kind], namespace, name), msgspec.json.decode(body, type=Json)
        except (sqlite3.Error, msgspec.DecodeError, KeyError) as error:
            raise self._damaged(error) from error

    def commit(self, writes: Iterable[tuple[Key, Json | None]], version: int) -> None:
        """Store or remove objects, all or none, and return once they are on the disk."""
        stored, removed = [], []
        for (kind, namespace, name), obj in writes:
            if obj is None:
                removed.append((kind.name, namespace, name))
            else:
                stored.append((kind.name, namespace, name, msgspec.json.encode(obj)))
        with self._connection as connection:
            connection.executemany("DELETE FROM objects WHERE kind = ? AND namespace = ? AND name = ?", removed)
            connection.executemany(
                "INSERT INTO objects VALUES (?, ?, ?, ?) "
                "ON CONFLICT (kind, namespace, name) DO UPDATE SET body = excluded.body",
                stored,
            )
            connection.execute("UPDATE counter SET version = ?", (version,))

    def close(self) -> None:
        self._connection.close()


def back_up(path: Path, copy: Path) -> None:
    """Write the store, as it is at one moment, to a new private file."""
    path.open("rb").close()
    copy.touch(mode=0o600, exist_ok=False)
    try:
        with closing(_reader(path)) as reader, closing(sqlite3.connect(copy)) as writer:
            reader.backup(writer)
    except sqlite3.Error as error:
        copy.unlink()
        raise UnusableStore(f"cannot copy {path} to {copy}: {error}") from error


def _reader(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)


def _create(path: Path) -> None:
    """The file appears whole or not at all, so an empty one always means damage."""
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600)
    with closing(sqlite3.connect(draft)) as connection:
        connection.executescript(_SCHEMA)
    draft.rename(path)
    folder = os.open(path.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)
