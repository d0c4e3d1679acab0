"""What a long history costs a server that starts."""

import asyncio
import time
from contextlib import closing

import msgspec
import psutil

from bench.latency import GPUS, cpu_seconds, peak_memory, train_job
from trainshed.api.kinds import POD, SECRET, TRAIN_JOB, WORKLOAD
from trainshed.api.objects import uid_of
from trainshed.cluster.store import Store
from trainshed.server.shelving import Shelver


def with_history(shed, count):
    """Run one job, stop the server, and store so many copies of all that the job left."""
    shed.apply(train_job("original", "echo hello"))
    shed.until("original", "Succeeded")
    shed("stop")
    shed.server.wait()
    with closing(Store(shed.home / "store.db")) as store:
        asyncio.run(_copy(store, count, shed.home / "pods"))
    return shed


async def _copy(store, count, pod_folders):
    Shelver(store)
    writer = asyncio.create_task(store.run())
    [job] = store.all(TRAIN_JOB)
    parts = [(kind, part) for kind in (WORKLOAD, SECRET, POD) for part in store.owned_by(uid_of(job), kind)]
    for n in range(count):
        renamed = {"original": f"copy-{n}"}
        for kind, obj in [(TRAIN_JOB, job), *parts]:
            text = msgspec.json.encode(obj).decode()
            for old, new in renamed.items():
                text = text.replace(old, new)
            renamed[uid_of(obj)] = uid = uid_of(store.insert(kind, msgspec.json.decode(text)))
            if kind is POD:
                (pod_folders / uid).mkdir()
        if n % 1000 == 0:
            await store.durable()
    await store.durable()
    writer.cancel()


def restart(shed):
    """Seconds until a new job has run, the server's CPU seconds, and its peak memory."""
    begin = time.perf_counter()
    shed.serve("--gpus", GPUS)
    shed.submit("first", "true")
    shed.until("first", "Succeeded")
    server = psutil.Process(shed.server.pid)
    return time.perf_counter() - begin, cpu_seconds(server), peak_memory(server)
