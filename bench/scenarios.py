"""Kueue's two scheduler scenarios, driven by concurrent clients.

Kueue's own runner finishes Workloads one at a time, which bounds what any server can show. This driver makes the same
queues and Workloads at the same moments, and plays their controller: it finishes each after its run time, and gives
back the admission of one that is evicted.
"""

import asyncio
import csv
import ssl
import statistics
import subprocess
import tempfile
import time
from base64 import b64decode
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import aiohttp
import msgspec
import yaml

from trainshed.api.objects import true_condition
from trainshed.translate import status

API = "/apis/kueue.x-k8s.io/v1beta2"
CLIENTS = 64


class Size(NamedTuple):
    name: str
    cpus: int
    priority: int
    count: int
    interval: float
    run_time: float


class Scenario(NamedTuple):
    cohorts: int
    queues: int
    sizes: tuple[Size, ...]


BASELINE = Scenario(
    5,
    6,
    (Size("small", 1, 50, 350, 0.1, 0.2), Size("medium", 5, 100, 100, 0.5, 0.5), Size("large", 20, 200, 50, 1.2, 1)),
)
LARGE_SCALE = Scenario(
    10,
    100,
    (Size("small", 1, 50, 35, 0.06, 0.15), Size("medium", 5, 100, 11, 0.3, 0.35), Size("large", 20, 200, 4, 0.7, 0.7)),
)


class Result(NamedTuple):
    workloads: int
    seconds: float
    mean_waits: dict[str, float]
    evictions: int


def _result(seconds, waits, evictions):
    means = {name: statistics.mean(some) for name, some in waits.items()}
    return Result(sum(map(len, waits.values())), seconds, means, evictions)


def _object(kind, name, namespace=None, **spec):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": kind, "metadata": metadata, "spec": spec}


class Driver:
    def __init__(self, session, scenario):
        self.session, self.scenario = session, scenario
        self.queues = [(f"cq-{c}-{q}", f"cohort-{c}") for c in range(scenario.cohorts) for q in range(scenario.queues)]
        self.left = len(self.queues) * sum(size.count for size in scenario.sizes)
        self.latest, self.created, self.waits, self.timers = {}, {}, defaultdict(list), {}
        self.writes, self.done, self.evictions = asyncio.Queue(), asyncio.Event(), 0

    async def send(self, method, path, body):
        async with self.session.request(method, path, data=msgspec.json.encode(body)) as response:
            text = await response.read()
            assert response.ok or response.status == 409, text
            return response.ok

    async def set_up(self):
        await self.send("POST", f"{API}/resourceflavors", _object("ResourceFlavor", "bench"))
        quota = {"name": "cpu", "nominalQuota": "20", "borrowingLimit": "100"}
        groups = [{"coveredResources": ["cpu"], "flavors": [{"name": "bench", "resources": [quota]}]}]
        preemption = {"reclaimWithinCohort": "Any", "withinClusterQueue": "LowerPriority"}
        for name, cohort in self.queues:
            spec = {"cohortName": cohort, "namespaceSelector": {}, "resourceGroups": groups, "preemption": preemption}
            await self.send(
                "POST", "/api/v1/namespaces", {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}
            )
            await self.send("POST", f"{API}/clusterqueues", _object("ClusterQueue", name, **spec))
            await self.send(
                "POST", f"{API}/namespaces/{name}/localqueues", _object("LocalQueue", name, name, clusterQueue=name)
            )

    async def run(self):
        await self.set_up()
        async with self.session.get(f"{API}/workloads") as listing:
            version = (await listing.json())["metadata"]["resourceVersion"]
        async with asyncio.TaskGroup() as group:
            begin = time.monotonic()
            loops = [self.follow(version), self.submit(begin), *(self.write() for _ in range(CLIENTS))]
            tasks = [group.create_task(loop) for loop in loops]
            await self.done.wait()
            taken = time.monotonic() - begin
            for task in tasks:
                task.cancel()
        return _result(taken, self.waits, self.evictions)

    def later(self, *write):
        self.writes.put_nowait(write)

    async def write(self):
        while True:
            act, *arguments = await self.writes.get()
            await act(*arguments)

    async def submit(self, begin):
        moments = sorted((n * size.interval, n, size) for size in self.scenario.sizes for n in range(size.count))
        for moment, n, size in moments:
            await asyncio.sleep(begin + moment - time.monotonic())
            for queue, _ in self.queues:
                self.later(self.create, queue, f"{size.name}-{n}", size)

    async def create(self, queue, name, size):
        container = {"name": "c", "resources": {"requests": {"cpu": str(size.cpus)}}}
        pod_sets = [{"name": "main", "count": 1, "template": {"spec": {"containers": [container]}}}]
        self.created[queue, name] = time.monotonic(), size
        workload = _object("Workload", name, queue, queueName=queue, priority=size.priority, podSets=pod_sets)
        await self.send("POST", f"{API}/namespaces/{queue}/workloads", workload)

    async def changes(self, version):
        """kube-apiserver ends a watch that falls behind."""
        while True:
            async with self.session.get(f"{API}/workloads?watch=true&resourceVersion={version}") as watch:
                async for line in watch.content:
                    event = msgspec.json.decode(line)
                    assert event["type"] != "ERROR", event
                    version = event["object"]["metadata"]["resourceVersion"]
                    yield event["object"]

    async def follow(self, version):
        async for workload in self.changes(version):
            key = workload["metadata"]["namespace"], workload["metadata"]["name"]
            self.latest[key] = workload
            if true_condition(workload, status.FINISHED):
                del self.latest[key]
                self.left -= 1
                if not self.left:
                    self.done.set()
            elif status.admission_of(workload) and status.eviction_reason(workload):
                if timer := self.timers.pop(key, None):
                    timer.cancel()
                self.evictions += 1
                self.later(self.put_status, key, status.released(workload, time.time()))
            elif status.admission_of(workload) and key not in self.timers:
                since, size = self.created[key]
                if since:
                    self.waits[size.name].append(time.monotonic() - since)
                    self.created[key] = None, size
                self.timers[key] = asyncio.get_running_loop().call_later(size.run_time, self.later, self.finish, key)

    async def finish(self, key):
        while key in self.timers and not await self.put_status(
            key, status.finished(self.latest[key], True, "", time.time())
        ):
            await asyncio.sleep(0.05)

    async def put_status(self, key, workload):
        return await self.send("PUT", f"{API}/namespaces/{key[0]}/workloads/{key[1]}/status", workload)


def drive(kubeconfig, scenario):
    config = yaml.safe_load(kubeconfig.read_text())
    cluster, token = config["clusters"][0]["cluster"], config["users"][0]["user"]["token"]
    tls = ssl.create_default_context(cadata=b64decode(cluster["certificate-authority-data"]).decode())

    async def run():
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        options = {"connector": aiohttp.TCPConnector(ssl=tls), "timeout": aiohttp.ClientTimeout()}
        async with aiohttp.ClientSession(cluster["server"], headers=headers, **options) as session:
            return await Driver(session, scenario).run()

    return asyncio.run(run())


def run_kueue_runner(runner, tree, generator, kubeconfig):
    """Kueue's own runner, which has to start inside its source tree. The time leaves out its clearing up."""
    runner, generator, kubeconfig = (Path(path).resolve() for path in (runner, generator, kubeconfig))
    with tempfile.TemporaryDirectory() as out:
        options = {"kubeconfig": kubeconfig, "generatorConfig": generator, "o": out, "qps": 1000, "burst": 2000}
        begin = time.time()
        words = [runner, "--timeout=1h", *(f"--{name}={value}" for name, value in options.items())]
        ran = subprocess.run(words, cwd=tree, capture_output=True, text=True, check=False)
        assert ran.returncode == 0, ran.stderr[-4000:]
        taken = Path(out, "summary.yaml").stat().st_mtime - begin
        rows = list(csv.DictReader(Path(out, "wlStates.csv").read_text().splitlines()))
    # It stops as soon as no queue reports a workload, whether or not that is so.
    finished, planned = sum(int(row["ms to finish"]) > 0 for row in rows), _planned(generator)
    assert finished == planned, f"the runner saw {finished} of its {planned} workloads finish"
    waits = defaultdict(list)
    for row in rows:
        waits[row["class name"]].append(int(row["ms to admitted"]) / 1000)
    return _result(taken, waits, sum(int(row["num evictions"]) for row in rows))


def _planned(generator):
    return sum(
        cohorts["count"] * queues["count"] * workloads["count"] * len(workloads["workloads"])
        for cohorts in yaml.safe_load(generator.read_text())["cohorts"]
        for queues in cohorts["queuesSets"]
        for workloads in queues["workloadsSets"]
    )
