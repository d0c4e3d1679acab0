"""Users do as they please while the server is killed at random.

CHAOS_KILLS says how often. The kills are dealt out in rounds, each with a home and a seed of its own, so that they
can run side by side. CHAOS_SEED is the first seed. It chooses what the users do, and has no say in the timing.
"""

import os
import random
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.e2e import forked
from tests.e2e.test_recovery import OPTIONS, shell_job
from tests.shed import eventually
from trainshed.api import keys
from trainshed.files import socket_address

KILLS = int(os.environ.get("CHAOS_KILLS", "10"))
SEED = int(os.environ.get("CHAOS_SEED", "0"))
KILLS_IN_A_ROUND = 50
KILLS_BETWEEN_RESTS = 25
ROUNDS = [(SEED + n, min(KILLS_IN_A_ROUND, left)) for n, left in enumerate(range(KILLS, 0, -KILLS_IN_A_ROUND))]
MOST_UNFINISHED = 16
TEAMS = ("vision", "speech")
ENDED = ("Succeeded", "Failed", "Cancelled")

# A GPU's lock is held until the last process of its pod is gone, the one that the job leaves behind included.
WITNESS = """
cd "$(dirname "$0")"
echo "$1 $TRAINSHED_ATTEMPT $RANK" >> starts
for gpu in ${CUDA_VISIBLE_DEVICES//,/ }; do
    exec {lock}> "gpu-$gpu"
    flock --nonblock $lock || [ $? != 1 ] || echo "$1 was given GPU $gpu while another job had it" >> clashes
done
setsid sleep 600 &
sleep "$2"
"""


class Users:
    """What they asked for, and how much of it the server acknowledged."""

    def __init__(self, shed, client, chance):
        self.shed, self.client, self.chance = shed, client, chance
        self.count = self.queue_edits = 0
        self.submitted, self.held, self.cancelled, self.perhaps_cancelled = set(), set(), set(), set()
        self.guarantees = {team: {2} for team in TEAMS}

    def post(self, path, body=None, *, refusals=()):
        reply = self.client.post(path, json=body)
        assert reply.status_code in (200, *refusals), reply.text
        return reply.is_success

    def order(self, verb, name):
        return self.post(f"/namespaces/default/jobs/{name}/{verb}", refusals=[409])

    def states(self, **which):
        return {job["name"]: job["state"] for job in self.client.get("/jobs", params=which).raise_for_status().json()}

    def act(self):
        unfinished = list(self.states(active=True))
        acts = [self.edit_queue, *[self.submit] * 5 * (len(unfinished) < MOST_UNFINISHED)]
        if unfinished:
            name = self.chance.choice(unfinished)
            acts += [lambda: self.cancel(name), lambda: self.hold(name), lambda: self.release(name)]
        self.chance.choice(acts)()

    def submit(self):
        self.count += 1
        name, choice = f"job-{self.count}", self.chance.choice
        job = shell_job(name, f"exec bash {self.shed.folder}/witness {name} {choice((0, 0.1, 0.5, 2))}")
        job["spec"]["trainer"] |= {
            "numNodes": choice((1, 2)),
            "resourcesPerNode": {"limits": {keys.GPU: choice((1, 3))}},
        }
        job["metadata"]["labels"] = {
            keys.QUEUE_NAME: choice(("default", *TEAMS)),
            keys.PRIORITY_CLASS: choice(("low", "normal", "high")),
        }
        self.post("/apply", {"documents": [job]})
        self.submitted.add(name)

    def preempt(self):
        """So that even a short round has one, and is killed in the middle of it. It also tries `processes_of`."""
        script = "[ $TRAINSHED_ATTEMPT = 0 ] || exit 0; trap 'sleep 1' TERM; echo > lent; sleep 600"
        self.shed.submit("borrower", f"echo borrower $TRAINSHED_ATTEMPT 0 >> starts; {script}", "--gpus", 8)
        self.shed.read("lent")
        assert len(processes_of(self.shed)) >= 2
        self.shed.submit("owner", "echo owner $TRAINSHED_ATTEMPT 0 >> starts", "--gpus", 2, "--queue", TEAMS[0])
        self.submitted |= {"borrower", "owner"}

    def cancel(self, name):
        self.perhaps_cancelled.add(name)
        if self.order("cancel", name):
            self.cancelled.add(name)

    def hold(self, name):
        if self.order("hold", name):
            self.held.add(name)

    def release(self, name):
        self.held.discard(name)
        self.order("release", name)

    def edit_queue(self):
        team, gpus = self.chance.choice(TEAMS), self.chance.randint(0, 4)
        self.guarantees[team].add(gpus)
        self.post(f"/queues/{team}/set", {"gpus": gpus})
        self.guarantees[team] = {gpus}
        self.queue_edits += 1

    def check_nothing_is_forgotten(self):
        assert self.submitted <= self.states().keys()
        guaranteed = {queue["name"]: queue["guaranteed_gpus"] for queue in self.client.get("/queues").json()}
        assert all(guaranteed[team] in self.guarantees[team] for team in TEAMS)

    def settle(self):
        def reach(names, *states):
            def late(**which):
                found = self.states(**which)
                return {name: found[name] for name in found.keys() & names if found[name] not in states}

            with suppress(AssertionError):
                eventually(lambda: not late(active=True), timeout=180)
            assert not late()

        reach(self.cancelled, *ENDED)
        reach(self.held, "Held", *ENDED)
        states = self.states()
        for name in states:
            if states[name] not in ENDED:
                self.release(name)
        reach(states, "Succeeded", "Cancelled")
        reach(states.keys() - self.perhaps_cancelled, "Succeeded")


def processes_of(shed):
    """The jobs' processes, which work in the folder, and the supervisors, whose errors go to their pods' folders."""
    found = []
    for process in psutil.process_iter():
        with suppress(OSError):
            folder, errors = (Path(f"/proc/{process.pid}/{link}").readlink() for link in ("cwd", "fd/2"))
            if folder == shed.folder or errors.is_relative_to(shed.home):
                found.append(process)
    return found


def check_the_processes(shed):
    """Of a server with nothing left to run."""
    starts = Counter(shed.read("starts").splitlines())
    assert [start for start, times in starts.items() if times > 1] == []
    assert (shed.folder / "clashes").read_text() == ""
    assert list(shed.folder.glob("gpu-*"))
    eventually(lambda: not processes_of(shed), "the last process to go")
    assert not any(queue["used_gpus"] or queue["waiting"] for queue in shed.json("queues"))


def check_the_histories(shed):
    """Every start is on record, and a job started again only because it was stopped. Returns the preemptions."""
    starts, recorded, preemptions = set(shed.read("starts").splitlines()), set(), 0
    for row in shed.json("jobs"):
        job = shed.job(row["name"])
        runs = [{f"{job['name']} {a['number']} {rank}" for rank in range(job["pods"])} for a in job["attempts"]]
        recorded.update(*runs)
        preemptions += job["preemptions"]
        assert {attempt["outcome"] for attempt in job["attempts"][:-1]} <= {"Preempted", "Held"}, job
        assert job["state"] != "Succeeded" or runs[-1] <= starts, job
    assert starts <= recorded
    return preemptions


def check_the_writing_stops(shed):
    api = shed.api()

    def version():
        return api.get("/api/v1/nodes").raise_for_status().json()["metadata"]["resourceVersion"]

    def is_still():
        before = version()
        time.sleep(2)
        return version() == before

    eventually(is_still, "the last write")


@pytest.mark.timeout(300 + 30 * min(KILLS, KILLS_IN_A_ROUND))
@pytest.mark.parametrize(("seed", "kills"), ROUNDS)
def test_killing_the_server_amid_any_work_loses_repeats_and_leaks_nothing(shed, seed, kills):
    (shed.folder / "witness").write_text(WITNESS)
    shed.touch("clashes")
    for team in TEAMS:
        shed("queue", "create", team, "--gpus", 2)
    shed("stop")
    chance, server = random.Random(seed), forked.serve(shed, *OPTIONS)

    with socket_address(shed.home) as address:
        transport = httpx.HTTPTransport(uds=address, verify=False, limits=httpx.Limits(max_keepalive_connections=0))
        client = httpx.Client(transport=transport, base_url="http://trainshed/trainshed/v1", timeout=60)
        users = Users(shed, client, chance)
        users.preempt()
        for kill in range(1, kills + 1):
            # Some servers die while they recover, and the others in the middle of a request or of what follows it.
            for _ in range(chance.choice((0, 5, 15))):
                users.act()
            threading.Timer(chance.uniform(0, 0.3), server.kill).start()
            with suppress(httpx.TransportError):
                while True:
                    users.act()
            server.join()
            assert server.exitcode == -9, shed.logged()

            server = forked.serve(shed, *OPTIONS)
            users.check_nothing_is_forgotten()
            if kill % KILLS_BETWEEN_RESTS == 0 or kill == kills:
                users.settle()
                check_the_processes(shed)

    check_the_writing_stops(shed)
    done = {
        "jobs": len(users.submitted),
        "cancels": len(users.cancelled),
        "preemptions": check_the_histories(shed),
        "queue edits": users.queue_edits,
    }
    print(f"seed {seed}: {kills} kills,", ", ".join(f"{count} {what}" for what, count in done.items()))
    assert all(done.values()), done
