"""For training scripts: know when to stop, and say when a checkpoint is saved.

    from trainshed import training

    for step in range(start, steps):
        train(step)
        if training.should_stop():
            save(training.checkpoint_dir())
            training.checkpoint_saved()
            break

This file needs only the standard library of Python 3.9 or later, so it can be copied into any environment or image.
Outside Trainshed it still works: SIGTERM is then the only notice, and nothing is reported.
"""

from __future__ import annotations

import atexit
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

__all__ = ["attempt", "checkpoint_dir", "checkpoint_saved", "report_progress", "should_stop"]


def checkpoint_dir(default: str | os.PathLike[str] = "checkpoints") -> Path:
    """The folder that all of the job's attempts share. `default` stands in for it outside Trainshed."""
    folder = Path(os.environ.get("TRAINSHED_CHECKPOINT_DIR") or default)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def attempt() -> int:
    """How many times the job has been started before."""
    return int(os.environ.get("TRAINSHED_ATTEMPT", "0"))


def should_stop(any_rank: Callable[[bool], bool] | None = None) -> bool:
    """Whether to save and exit now. Every rank must call this at the same steps, and all get the same answer.

    From the first call on, the job is given notice instead of SIGTERM, and has its whole grace period to save.

    Ranks agree through `torch.distributed` once that is initialized. Under another framework, pass `any_rank`: a
    collective that tells whether any rank gave it True.
    """
    return (any_rank or _any_torch_rank)(_notice.given())


def checkpoint_saved() -> None:
    """Tell the scheduler that the work so far is safe. One rank's call is enough. It never blocks or raises."""
    _reporter.send(saved=time.monotonic())


def report_progress(done: float, total: float, **metrics: object) -> None:
    """Show progress, and metrics such as `loss=0.3`, in `trainshed jobs`. It never blocks."""
    status = {
        "lastUpdatedTime": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "progressPercentage": min(max(int(100 * done / total), 0), 100),
        "metrics": [{"name": name[:64], "value": str(value)[:64] or "-"} for name, value in metrics.items()],
    }
    _reporter.send(trainerStatus=status)


def _any_torch_rank(stop: bool) -> bool:
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return stop
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    votes = sys.modules["torch"].tensor([int(stop)], device=device)
    dist.all_reduce(votes)
    return bool(votes.item())


def _control_file(name: str) -> Path | None:
    folder = os.environ.get("TRAINSHED_CONTROL_DIR")
    return Path(folder, name) if folder else None


class _Notice:
    def __init__(self) -> None:
        self._listening = self._signalled = False

    def given(self) -> bool:
        if not self._listening:
            self._listen()
        file = _control_file("notice")
        return self._signalled or (file is not None and file.exists() and file.stat().st_size > 0)

    def _listen(self) -> None:
        self._listening = True
        # SIGTERM still comes if the job is preempted before the server has heard that it listens.
        if threading.current_thread() is threading.main_thread():
            earlier = signal.getsignal(signal.SIGTERM)

            def on_sigterm(signum: int, frame: object) -> None:
                self._signalled = True
                if callable(earlier):
                    earlier(signum, None)

            signal.signal(signal.SIGTERM, on_sigterm)
        _reporter.send(listening=True)


class _Reporter:
    """Sends the latest news from a thread, until it gets through: training must not wait for a server."""

    INTERVAL = 1.0

    def __init__(self) -> None:
        self._news: dict[str, object] = {}
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    def send(self, **news: object) -> None:
        if _control_file("url") is None:
            return
        with self._lock:
            self._news.update(news)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="trainshed-reporter", daemon=True)
                self._thread.start()
                atexit.register(self._flush)
        self._wake.set()

    def _run(self) -> None:
        while self._wake.wait():
            self._wake.clear()
            if not self._flush():
                self._wake.set()
            time.sleep(self.INTERVAL)

    def _flush(self) -> bool:
        with self._lock:
            news = dict(self._news)
        if news and not _post(news):
            return False
        with self._lock:
            self._news = {key: value for key, value in self._news.items() if value is not news.get(key)}
        return True


def _post(news: dict[str, object]) -> bool:
    """Returns whether the server answered."""
    import ssl
    from http.client import HTTPException, HTTPSConnection
    from urllib.parse import urlsplit

    body = dict(news)
    if isinstance(saved := body.pop("saved", None), float):
        body["checkpointAge"] = time.monotonic() - saved
    try:
        url, token, authority = (Path(str(_control_file(name))).read_text() for name in ("url", "token", "ca.crt"))
        address = urlsplit(url)
        connection = HTTPSConnection(address.netloc, context=ssl.create_default_context(cadata=authority), timeout=2)
        try:
            connection.request("POST", address.path, json.dumps(body), {"Authorization": f"Bearer {token}"})
            return connection.getresponse().status < 500
        finally:
            connection.close()
    except (OSError, HTTPException):
        return False


_notice, _reporter = _Notice(), _Reporter()
