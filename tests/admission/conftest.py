import asyncio
import logging
import time
from types import SimpleNamespace

import pytest

from tests.admission.lab import Clock, Lab
from trainshed.cluster import store


@pytest.fixture
async def lab(tmp_path, monkeypatch, caplog):
    clock = Clock()
    monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: clock.elapsed)
    monkeypatch.setattr(store, "time", SimpleNamespace(time=clock, time_ns=time.time_ns))
    lab = Lab(tmp_path / "store.db", clock)
    yield lab
    await lab.stop()
    # A controller logs a failed step and tries it again, which would hide a bug from the test.
    errors = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    assert bool(errors) == lab.expects_errors, [record.exc_info or record.message for record in errors]
