"""Reading a container's output, as the pod log API serves it."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from trainshed.node.logfile import STAMP, index_path, segment_path

CHUNK = 1 << 16
POLL = 0.03


class Position(NamedTuple):
    segment: int
    offset: int


class Log:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def read(
        self,
        *,
        growing: Callable[[], bool],
        tail_lines: int | None,
        since: float | None,
        timestamps: bool,
    ) -> AsyncIterator[bytes]:
        """Yield the output in chunks, and wait for more for as long as `growing` says to."""
        position = Position(0, 0)
        if tail_lines is not None:
            position = await asyncio.to_thread(self._tail, tail_lines)
        if since is not None:
            position = max(position, next((p for p, at in self._stamps() if at >= since), self._end()))
        stamper = _Stamper(self._folder) if timestamps else None
        while True:
            # These are asked before reading, so that what is written just before the end is not missed.
            more, later = growing(), [n for n in self._segments() if n > position.segment]
            if data := self._chunk(position):
                yield stamper.stamp(position, data) if stamper else data
                position = Position(position.segment, position.offset + len(data))
                await asyncio.sleep(0)
            elif later:
                if later[0] > position.segment + 1:
                    yield b"\n[trainshed: output is missing here, because the log outgrew its limit]\n"
                position = Position(later[0], 0)
            elif more:
                await asyncio.sleep(POLL)
            else:
                return

    def _segments(self) -> list[int]:
        return sorted(int(path.stem) for path in self._folder.glob("*.out"))

    def _chunk(self, position: Position, size: int = CHUNK) -> bytes:
        try:
            with segment_path(self._folder, position.segment).open("rb") as file:
                return os.pread(file.fileno(), size, position.offset)
        except FileNotFoundError:
            return b""

    def _size(self, segment: int) -> int:
        try:
            return segment_path(self._folder, segment).stat().st_size
        except FileNotFoundError:
            return 0

    def _end(self) -> Position:
        last = max(self._segments(), default=0)
        return Position(last, self._size(last))

    def _stamps(self) -> Iterator[tuple[Position, float]]:
        for segment in self._segments():
            for offset, at in _index(self._folder, segment):
                yield Position(segment, offset), at

    def _tail(self, lines: int) -> Position:
        end = self._end()
        if lines == 0:
            return end
        for segment in reversed(self._segments()):
            # The last byte is left out: a newline there ends the last line, and starts none.
            stop = end.offset - 1 if segment == end.segment else self._size(segment)
            while stop > 0:
                start = max(0, stop - CHUNK)
                pieces = self._chunk(Position(segment, start), stop - start).rsplit(b"\n", lines)
                if len(pieces) > lines:
                    return Position(segment, start + len(pieces[0]) + 1)
                lines, stop = lines - (len(pieces) - 1), start
        return Position(0, 0)


class _Stamper:
    """Starts each line with the time at which it arrived."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._at_line_start = True
        self._segment, self._entry = -1, 0

    def stamp(self, position: Position, data: bytes) -> bytes:
        if position.segment != self._segment:
            self._segment, self._entry = position.segment, 0
        entries, entry = _index(self._folder, self._segment, self._entry) or [(0, 0.0)], 0
        parts, offset = [], position.offset
        for line in data.splitlines(keepends=True):
            while entry + 1 < len(entries) and entries[entry + 1][0] <= offset:
                entry += 1
            if self._at_line_start:
                parts.append(datetime.fromtimestamp(entries[entry][1], UTC).strftime("%FT%T.%fZ ").encode())
            parts.append(line)
            self._at_line_start, offset = line.endswith(b"\n"), offset + len(line)
        self._entry += entry
        return b"".join(parts)


def _index(folder: Path, segment: int, first: int = 0) -> list[tuple[int, float]]:
    try:
        with index_path(folder, segment).open("rb") as file:
            file.seek(first * STAMP.size)
            data = file.read()
    except FileNotFoundError:
        return []
    return list(STAMP.iter_unpack(data[: len(data) - len(data) % STAMP.size]))
