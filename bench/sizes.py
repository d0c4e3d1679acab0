"""What each interface costs at a given size. The inputs are drawn by chance, from the size as the seed."""

import json
import random
import sys
import time
from typing import NamedTuple

import psutil
import yaml

from bench.latency import GPUS, cpu_seconds, peak_memory, train_job
from tests.shed import eventually
from tests.simulator.builders import manifests
from trainshed.api import keys

TEAMS = ("vision", "speech", "robots", "language")
LOADS = 10

# A process counts its parent's memory as its own until it has grown larger, so the parent has to be small.
_WEIGH = """import os, sys
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, file=sys.stderr)
sys.exit(bool(status))
"""


class Cost(NamedTuple):
    """CPU time is the client's and the server's together. Memory is the peak of whichever took more."""

    seconds: float
    cpu_seconds: float
    memory: int


def _rest(server):
    """Wait until the server has done with what came before. It may go on writing a few events."""
    eventually(lambda: server.cpu_percent(interval=1) < 3, "the server to rest", timeout=900)


def _cost(shed, act, times=1):
    """`act` returns the CPU time and memory of its own side."""
    server = shed.server and psutil.Process(shed.server.pid)
    if server:
        _rest(server)
    begin, before = time.perf_counter(), cpu_seconds(server) if server else 0
    cpus, memories = zip(*(act() for _ in range(times)), strict=True)
    seconds = time.perf_counter() - begin
    served, held = (cpu_seconds(server) - before, peak_memory(server)) if server else (0, 0)
    return Cost(seconds / times, (sum(cpus) + served) / times, max(*memories, held))


def _command(shed, *words):
    def act():
        shed.prefix = [sys.executable, "-IS", "-c", _WEIGH]
        with (shed.folder / "printed").open("w") as printed:
            cpu, memory = shed(*words, stdout=printed).stderr.split()[-2:]
        shed.prefix = []
        return float(cpu), int(memory)

    return _cost(shed, act)


def _write_jobs(shed, count):
    chance = random.Random(count)

    def job(name):
        doc = train_job(name, f"exec sleep {chance.randrange(3600, 7200)}", gpus=chance.choice((1, 1, 2)))
        doc["spec"]["trainer"] |= {"numNodes": chance.choice((1, 2, 4)), "env": [{"name": "LR", "value": name}]}
        doc["metadata"]["labels"] = {
            keys.QUEUE_NAME: chance.choice(TEAMS),
            keys.PRIORITY_CLASS: chance.choice(("low", "normal", "high")),
            keys.MAX_EXEC_TIME: str(chance.randrange(3600, 86400)),
        }
        return doc

    (shed.folder / "jobs.yaml").write_text(yaml.dump_all((job(f"job-{n}") for n in range(count)), Dumper=yaml.CDumper))


def _serve_teams(shed):
    shed.serve("--gpus", GPUS)
    for team in TEAMS:
        shed("queue", "create", team, "--gpus", GPUS // len(TEAMS))


def backlog(shed, count):
    _serve_teams(shed)
    _write_jobs(shed, count)
    yield "`apply`", _command(shed, "apply", "-f", "jobs.yaml")
    yield "`why`", _command(shed, "why", f"job-{count - 1}")
    yield "`jobs`", _command(shed, "jobs")
    browser = shed.api()
    seat = browser.get(shed("dashboard", "--url").stdout.strip()).headers["Location"]
    for name, page in (("overview", ""), ("jobs", "jobs"), ("usage", "usage")):

        def load(page=page):
            browser.get(seat + page).raise_for_status()
            return 0, 0

        yield f"The dashboard's {name}", _cost(shed, load, LOADS)


def sdk(shed, count):
    from kubeflow.common.types import KubernetesBackendConfig
    from kubeflow.trainer import TrainerClient

    _serve_teams(shed)
    _write_jobs(shed, count)
    shed("apply", "-f", "jobs.yaml")
    client = TrainerClient(KubernetesBackendConfig(config_file=str(shed.kubeconfig()), namespace="default"))

    def list_jobs():
        before = time.process_time()
        assert len(client.list_jobs()) == count
        return time.process_time() - before, 0

    yield "The SDK's `list_jobs`", _cost(shed, list_jobs)


def logs(shed, lines):
    shed.serve("--gpus", GPUS).submit("talker", f"seq -f 'step %.0f, loss 0.693' {lines // 2}", "--nodes", 2)
    shed("wait", "talker")
    yield "`logs`", _command(shed, "logs", "talker")
    assert (shed.folder / "printed").read_bytes().count(b"\n") == lines


def render(shed, count):
    _write_jobs(shed, count)
    yield "`render`", _command(shed, "render", "-f", "jobs.yaml")


def import_determined(shed, count):
    chance = random.Random(count)
    policies = ("priority", "fair_share", "round_robin")
    pools = [{"pool_name": f"pool-{n}", "scheduler": {"type": chance.choice(policies)}} for n in range(count)]
    manager = {"type": "agent", "default_aux_resource_pool": "pool-0", "default_compute_resource_pool": "pool-1"}
    (shed.folder / "master.yaml").write_text(yaml.dump({"resource_manager": manager, "resource_pools": pools}))
    yield "`import determined`", _command(shed, "import", "determined", "master.yaml")


def import_yunikorn(shed, count):
    chance = random.Random(count)

    def leaf(n):
        gpus = chance.randint(1, 16)
        return {"name": f"team-{n}", "resources": {"guaranteed": {keys.GPU: gpus}, "max": {keys.GPU: 2 * gpus}}}

    groups = [{"name": f"group-{n}", "queues": list(map(leaf, range(10)))} for n in range(count // 10)]
    config = {"partitions": [{"name": "default", "queues": [{"name": "root", "submitacl": "*", "queues": groups}]}]}
    (shed.folder / "queues.yaml").write_text(json.dumps(config))
    yield "`import yunikorn`", _command(shed, "import", "yunikorn", "queues.yaml")


def simulate(shed, count):
    """The jobs ask for about four fifths of 256 GPUs."""
    chance, now, rows = random.Random(count), 0.0, ["submit_time,duration,gpus,queue"]
    for _ in range(count):
        now += chance.expovariate(1 / 56)
        seconds, gpus = 1 + chance.expovariate(1 / 3600), chance.choice((1, 1, 2, 4, 8))
        rows.append(f"{now:.0f},{seconds:.0f},{gpus},{chance.choice(TEAMS)}")
    (shed.folder / "trace.csv").write_text("\n".join(rows))
    (shed.folder / "site.yaml").write_text(yaml.safe_dump_all(manifests([8] * 32, **dict.fromkeys(TEAMS, 64))))
    yield "`simulate`", _command(shed, "simulate", "trace.csv", "-f", "site.yaml")


USUAL = {
    backlog: (1000, "unfinished jobs"),
    sdk: (100, "jobs"),
    logs: (500_000, "lines"),
    render: (100, "jobs"),
    import_determined: (50, "pools"),
    import_yunikorn: (200, "queues"),
    simulate: (5000, "jobs"),
}
"""Each takes a home with no server and a size, and yields the names and costs of what it measures."""
