"""A busy machine's day, with the waiting left out: a real job for every fifteen seconds."""

import os

import psutil

from bench.latency import train_job
from tests.shed import eventually

JOBS_AN_HOUR = 240
HOURS_BETWEEN_LOOKS = 6


def _disk(folder):
    total = 0
    for top, folders, files in os.walk(folder):
        for name in (*folders, *files):
            try:
                total += os.lstat(f"{top}/{name}").st_blocks * 512
            except FileNotFoundError:  # The server is removing it.
                continue
    return total


def footprints(shed):
    """The server's memory and its folder's size, in bytes, at each look."""
    server = psutil.Process(shed.server.pid)
    shed.touch("ran")
    for hour in range(1, 25):
        names = [f"hour-{hour}-{n}" for n in range(JOBS_AN_HOUR)]
        shed.apply(*(train_job(name, f"seq 1000; echo >> {shed.folder}/ran") for name in names))
        eventually(lambda due=hour * JOBS_AN_HOUR: (shed.folder / "ran").stat().st_size == due, timeout=600)
        if hour % HOURS_BETWEEN_LOOKS == 0:
            yield server.memory_info().rss, _disk(shed.home)
