"""The SQLite file: its format, and the checks that keep a newer or damaged one from being used or replaced."""

import asyncio
import os
import sqlite3
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from trainshed.api.errors import StorageFailed
from trainshed.api.kinds import BY_NAME, Kind
from trainshed.api.objects import Json
from trainshed.cluster.interface import Key
from trainshed.home import unwritable

FORMAT = 2
APPLICATION_ID = int.from_bytes(b"Tshd")

_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)
"""Even opening the store writes a little beside it."""

_SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = 1;
CREATE TABLE objects (kind TEXT, namespace TEXT, name TEXT, body BLOB NOT NULL, PRIMARY KEY (kind, namespace, name));
CREATE TABLE counter (version INTEGER NOT NULL);
INSERT INTO counter VALUES (0);
PRAGMA journal_mode = WAL;
"""
_UPGRADES = {
    2: """
    ALTER TABLE objects ADD COLUMN shelved INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX at_hand ON objects (shelved) WHERE NOT shelved;
    CREATE TABLE shelved_under (
        owner TEXT, kind TEXT, namespace TEXT, name TEXT, PRIMARY KEY (owner, kind, namespace, name)
    ) WITHOUT ROWID;
    """
}
"""What leads to each format from the one before. A new store takes the same steps."""

_AT_KEY = "WHERE kind = ? AND namespace = ? AND name = ?"


class UnusableStore(Exception):
    """The store cannot be opened as it is. It has not been changed."""


class Batch(NamedTuple):
    version: int
    deleted: Mapping[str, Key]
    """By uid. They go first, so that a namesake gets a new row and the rows stay in order of age."""
    writes: Mapping[Key, Json]
    shelved: Mapping[Key, Collection[str]]
    """With the uids of their owners."""


class Database:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # Unlike `exists`, a listing does not take a store that cannot be looked at for none.
            if path.name not in os.listdir(path.parent):
                _create(path)
            # Closing a writable connection folds the log into the file, so look through a read-only one first.
            with closing(_reader(path)) as reader:
                found = self._checked_format(reader)
            self._connection = sqlite3.connect(path, check_same_thread=False)
            self._connection.execute("PRAGMA synchronous = FULL")
            for step in range(found + 1, FORMAT + 1):
                self._connection.executescript(f"BEGIN; {_UPGRADES[step]} PRAGMA user_version = {step}; COMMIT;")
            self._reader = _reader(path)  # Nothing may see a commit that is under way.
            self.version: int = self._connection.execute("SELECT version FROM counter").fetchone()[0]
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) in _NO_ROOM:
                raise StorageFailed(unwritable(path.parent, error)) from error
            raise self._damaged(error) from error

    def _checked_format(self, reader: sqlite3.Connection) -> int:
        def pragma(name: str) -> int | str:
            value: int | str = reader.execute(f"PRAGMA {name}").fetchone()[0]
            return value

        if pragma("application_id") != APPLICATION_ID:
            raise self._damaged("it is not a Trainshed store")
        if (found := int(pragma("user_version"))) not in range(1, FORMAT + 1):
            raise UnusableStore(
                f"{self.path} has store format {found}, and this Trainshed reads formats up to {FORMAT}. "
                "A newer Trainshed wrote it: upgrade, or set TRAINSHED_HOME to another folder."
            )
        if (verdict := pragma("quick_check")) != "ok":
            raise self._damaged(verdict)
        return found

    def _damaged(self, cause: object) -> UnusableStore:
        return UnusableStore(
            f"{self.path} is damaged ({cause}) and has been left as it is. "
            "Restore it from a backup, or set TRAINSHED_HOME to another folder to start afresh."
        )

    def load(self) -> Iterator[tuple[Key, Json]]:
        """Every object that is not shelved, oldest first."""
        try:
            rows = self._reader.execute("SELECT kind, namespace, name, body FROM objects WHERE NOT shelved")
            for kind, namespace, name, body in rows:
                yield Key(BY_NAME[kind], namespace, name), msgspec.json.decode(body, type=Json)
        except (sqlite3.Error, msgspec.DecodeError, KeyError) as error:
            raise self._damaged(error) from error

    def census(self) -> dict[Kind, int]:
        return {BY_NAME[kind]: count for kind, count in self._ask("SELECT kind, count(*) FROM objects GROUP BY kind")}

    def read(self, key: Key) -> Json | None:
        rows = self._ask(f"SELECT body FROM objects {_AT_KEY}", *_row(key))
        try:
            return msgspec.json.decode(rows[0][0], type=Json) if rows else None
        except msgspec.DecodeError as error:
            raise StorageFailed(str(self._damaged(error))) from error

    def keys(self, kind: Kind, namespace: str) -> list[Key]:
        """Of one namespace or of every one, oldest first."""
        within = "namespace = ?" if namespace else "namespace >= ?"
        query = f"SELECT namespace, name FROM objects WHERE kind = ? AND {within} ORDER BY rowid"
        return [Key(kind, *row) for row in self._ask(query, kind.name, namespace)]

    def uids(self, kind: Kind) -> set[str]:
        query = "SELECT json_extract(CAST(body AS TEXT), '$.metadata.uid') FROM objects WHERE kind = ?"
        return {uid for (uid,) in self._ask(query, kind.name)}

    def shelved_under(self, owner: str) -> list[Key]:
        """What had that owner when it was shelved. Some of it may have changed or gone since."""
        rows = self._ask("SELECT kind, namespace, name FROM shelved_under WHERE owner = ?", owner)
        return [Key(BY_NAME[kind], namespace, name) for kind, namespace, name in rows]

    def _ask(self, query: str, *values: str) -> list[Any]:
        try:
            return self._reader.execute(query, values).fetchall()
        except sqlite3.Error as error:
            raise StorageFailed(f"cannot read {self.path}: {error}") from error

    async def commit(self, batch: Batch) -> None:
        """All of it or none. Returns once it is on the disk.

        Only the wait for the disk is left to a thread: there, each row would queue for the interpreter's lock.
        """
        try:
            run = self._connection.executemany
            run(f"DELETE FROM objects {_AT_KEY}", map(_row, batch.deleted.values()))
            run(
                "INSERT INTO objects VALUES (?, ?, ?, ?, 0) "
                "ON CONFLICT (kind, namespace, name) DO UPDATE SET body = excluded.body, shelved = 0",
                ((*_row(key), msgspec.json.encode(obj)) for key, obj in batch.writes.items()),
            )
            run(f"UPDATE objects SET shelved = 1 {_AT_KEY}", map(_row, batch.shelved))
            owned = ((owner, *_row(key)) for key, owners in batch.shelved.items() for owner in owners)
            run("INSERT OR IGNORE INTO shelved_under VALUES (?, ?, ?, ?)", owned)
            run("DELETE FROM shelved_under WHERE owner = ?", zip(batch.deleted))
            self._connection.execute("UPDATE counter SET version = ?", (batch.version,))
            await asyncio.to_thread(self._connection.commit)
        except sqlite3.Error:
            self._connection.rollback()
            raise

    def close(self) -> None:
        self._reader.close()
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


def _row(key: Key) -> tuple[str, str, str]:
    return key.kind.name, key.namespace, key.name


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
