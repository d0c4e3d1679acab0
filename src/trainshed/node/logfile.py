"""A container's output on disk: raw bytes in segments, each beside an index of when its bytes arrived."""

import os
import struct
import time
from contextlib import suppress
from pathlib import Path

SEGMENT_BYTES = 64 << 20
SEGMENTS_KEPT = 3
"""The latest ones. The first is kept as well, because it shows how the job was set up."""

STAMP = struct.Struct("<Id")
"""An index entry: the bytes from this offset on arrived at this time."""
STAMP_INTERVAL = 0.1


def log_folder(pod_folder: Path, container: str) -> Path:
    return pod_folder / f"{container}.log"


def segment_path(folder: Path, number: int) -> Path:
    return folder / f"{number}.out"


def index_path(folder: Path, number: int) -> Path:
    return folder / f"{number}.time"


class LogWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._number, self._size, self._stamped = 0, 0, 0.0
        self._files: tuple[int, int] | None = None

    def write(self, data: bytes) -> None:
        # On a full disk output is dropped, since the alternative is to block the job.
        with suppress(OSError):
            if self._size >= SEGMENT_BYTES:
                self._rotate()
            segment, index = self._files or self._open()
            if (now := time.time()) - self._stamped >= STAMP_INTERVAL:
                os.write(index, STAMP.pack(self._size, now))
                self._stamped = now
            self._size += os.write(segment, data)

    def _open(self) -> tuple[int, int]:
        self._folder.mkdir(exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        index = os.open(index_path(self._folder, self._number), flags, 0o600)
        self._files = os.open(segment_path(self._folder, self._number), flags, 0o600), index
        return self._files

    def _rotate(self) -> None:
        for descriptor in self._files or ():
            os.close(descriptor)
        self._number, self._size, self._stamped, self._files = self._number + 1, 0, 0.0, None
        if (oldest := self._number - SEGMENTS_KEPT) > 0:
            segment_path(self._folder, oldest).unlink()
            index_path(self._folder, oldest).unlink()
