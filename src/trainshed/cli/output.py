"""A job's output: every rank of every attempt, as one stream."""

import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from trainshed.cli.client import RETRY_INTERVAL, Client, Disconnected, Json, Refusal

LONGEST_LINE = 1 << 16
LAST_LINES = 10

_TORCHRUN_GIVES_UP = re.compile(r"elastic/multiprocessing/api.py:\d+\] (failed \(exitcode|Sending process)")


class Output:
    def __init__(self, client: Client, *, follow: bool, rank: int | None = None, tail: int | None = None) -> None:
        self._client, self._follow, self._rank, self._tail = client, follow, rank, tail
        self._lock = threading.Lock()
        self._seen: set[tuple[str, str]] = set()
        self._attempts: set[int] = set()
        self._readers: list[threading.Thread] = []
        self.ends_a_line = True

    def add(self, job: Json, attempt: Json) -> None:
        """Print the containers that are new. When following, each has a thread of its own."""
        for pod in attempt["pods"]:
            self._attempts.add(attempt["number"])
            for container in pod["containers"]:
                if self._rank not in (None, pod["rank"]) or (pod["name"], container) in self._seen:
                    continue
                self._seen.add((pod["name"], container))
                labels = [str(pod["rank"])] if job["pods"] > 1 and self._rank is None else []
                labels += [container] if len(pod["containers"]) > 1 else []
                prefix = f"[{' '.join(labels)}] ".encode() if labels else b""
                chunks = self._chunks(pod["name"], container)
                reader = threading.Thread(target=self._copy, args=(chunks, prefix), daemon=True)
                reader.start()
                self._readers.append(reader)
                if not self._follow:
                    self.drain()

    def has_shown(self, attempt: Json) -> bool:
        return attempt["number"] in self._attempts

    def drain(self) -> None:
        while self._readers:
            self._readers.pop().join()

    def _chunks(self, pod: str, container: str) -> Iterator[bytes]:
        """The whole log once, even if the server restarts on the way."""
        printed, tail = 0, self._tail
        while True:
            try:
                # Where a tail began cannot be found again, so after a restart it goes on from the end.
                skip = printed if self._tail is None else 0
                for data in self._client.log(pod, container, follow=self._follow, tail=tail):
                    fresh, skip = data[skip:], max(0, skip - len(data))
                    printed += len(fresh)
                    yield fresh
                return
            except Disconnected:
                tail = None if self._tail is None else 0
                time.sleep(RETRY_INTERVAL)
            except Refusal as refusal:
                yield f"[trainshed: no log: {refusal.message}]\n".encode()
                return

    def _copy(self, chunks: Iterator[bytes], prefix: bytes) -> None:
        rest = b""
        for data in chunks:
            if not prefix:
                self._write(data)
                continue
            data = rest + data
            # A progress bar ends its lines with a carriage return, and is no use unless shown at once.
            end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, len(data) - 1)) + 1
            lines, rest = data[:end].splitlines(keepends=True), data[end:]
            if len(rest) > LONGEST_LINE:
                lines, rest = [*lines, rest + b"\n"], b""
            self._write(b"".join(prefix + line for line in lines))
        if rest:
            self._write(prefix + rest + b"\n")

    def _write(self, data: bytes) -> None:
        with self._lock:
            try:
                while data:
                    self.ends_a_line = data.endswith(b"\n")
                    data = data[os.write(sys.stdout.fileno(), data) :]
            except BrokenPipeError:  # As under `| head`.
                os._exit(141)


def last_lines(client: Client, attempt: Json) -> list[str]:
    """How the output of the rank that failed first ends."""
    pod = next((pod for pod in attempt["pods"] if pod["name"] == attempt["failed_pod"]), None)
    if pod is None:
        return []
    container = pod["failed_container"] or pod["containers"][-1]
    data = b""
    with suppress(Refusal):  # A log that cannot be read must not hide how the job ended.
        for chunk in client.log(pod["name"], container, follow=False, tail=200):
            data = (data + chunk)[-LONGEST_LINE:]
    return [line[-300:] for line in _own_part(data.decode(errors="replace").splitlines())[-LAST_LINES:]]


def _own_part(lines: list[str]) -> list[str]:
    """torchrun ends with fifty lines about itself. What the script said comes before them."""
    own = next((i for i, line in enumerate(lines) if _TORCHRUN_GIVES_UP.search(line)), 0)
    return lines[:own] or lines
