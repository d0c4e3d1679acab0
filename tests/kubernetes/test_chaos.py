"""Users do as they please while the operator, with the rights that we ship, is killed at random.

CHAOS_KILLS says how often, and CHAOS_SEED chooses what the users do. The machine's timing is no part of the seed.
"""

import os
import random
import threading
import time
from collections import Counter

import pytest

from tests.e2e.test_chaos import KILLS_BETWEEN_RESTS, SEED, TEAMS, Users
from tests.kubernetes.lab import HOME, Lab, eventually, install_for_outside, operator_process, outcomes
from trainshed.api import keys, kinds
from trainshed.api.objects import labels_of, name_of
from trainshed.api.pods import has_ended
from trainshed.api.record import Outcome, record_of

KILLS = int(os.environ.get("CHAOS_KILLS", "4"))


class KubectlUsers(Users):
    """The API server outlives the operator, so all that they ask for is acknowledged."""

    def __init__(self, lab, witness, chance):
        super().__init__(None, None, chance)
        self.lab, self.witness = lab, witness

    def workloads(self):
        found = self.lab.cluster.listed(kinds.WORKLOAD, "", self.lab.namespace)
        by_job = {labels_of(workload)[keys.JOB_NAME]: workload for workload in found}
        assert len(by_job) == len(found), "a job has two Workloads"
        return by_job

    def states(self, active=False):
        time.sleep(0.1)  # It is polled, and each look costs the API server a list.
        workloads = self.workloads()
        states = {name: record_of(workloads.get(name, {})).state for name in sorted(self.submitted)}
        return {name: state for name, state in states.items() if not (active and state.is_final)}

    def order(self, verb, name):
        if verb == "cancel":
            return self.lab.kubectl("annotate", "trainjob", name, f"{keys.CANCEL}=true")
        patch = f'{{"spec": {{"active": {str(verb == "release").lower()}}}}}'
        workload = self.workloads().get(name)
        return workload and self.lab.kubectl("patch", "workload", name_of(workload), "--type=merge", "-p", patch)

    def submit(self):
        self.count += 1
        name, choice = f"job-{self.count}", self.chance.choice
        script = f"echo $(hostname) $TRAINSHED_ATTEMPT >> $TRAINSHED_CHECKPOINT_DIR/starts; sleep {choice((0, 1, 3))}"
        place = {"queue": choice(("default", *TEAMS)), "priority": choice(("low", "normal", "high"))}
        self.lab.submit(name, script, nodes=choice((1, 2)), gpus=choice((1, 3)), **place)
        self.submitted.add(name)

    def edit_queue(self):
        self.lab.queue(self.chance.choice(TEAMS), self.chance.randint(0, 4))

    def check_the_aftermath(self):
        lab = self.lab
        for name, workload in self.workloads().items():
            record = record_of(workload)
            starts = Counter(
                line for file in self.witness.glob(f"*/{name}-*/starts") for line in file.read_text().splitlines()
            )
            assert set(starts.values()) <= {1}, starts
            if record.state == "Succeeded":
                # Kubernetes gives no GPU two owners. A gang sent to one that was taken would have been withdrawn.
                assert set(outcomes(record)[:-1]) <= {Outcome.PREEMPTED, Outcome.HELD}, record
                ranks = range(workload["spec"]["podSets"][0]["count"])
                assert all(f"{name}-node-0-{rank} {record.attempts[-1].number}" in starts for rank in ranks)
        eventually(lambda: all(map(has_ended, lab.get("pods")["items"])), "the last pod to end")
        counts = ("admittedWorkloads", "pendingWorkloads")
        eventually(lambda: not any(q["status"].get(c) for q in lab.get("clusterqueues")["items"] for c in counts))


@pytest.mark.timeout(900 + 60 * KILLS)
def test_killing_the_operator_amid_any_work_loses_repeats_and_leaks_nothing(cluster, tmp_path):
    kubeconfig, lab, chance = install_for_outside(cluster), Lab(cluster), random.Random(SEED)
    cluster.await_definitions()
    for team in TEAMS:
        lab.queue(team, 2)
    users = KubectlUsers(lab, tmp_path, chance)

    def operator():
        return operator_process(kubeconfig, tmp_path / "log", "--checkpoint-host-path", tmp_path)

    for kill in range(1, KILLS + 1):
        with operator() as process:
            # Some die while they recover, and the others in the middle of what a request leads to.
            for _ in range(chance.choice((0, 4, 8))):
                users.act()
            threading.Timer(chance.uniform(0, 1), process.kill).start()
            while process.poll() is None:
                users.act()
            assert process.returncode == -9
        cluster.kubectl("delete", *HOME, "lease/trainshed")  # Spares the next one the wait for it to lapse.
        users.act()
        if kill % KILLS_BETWEEN_RESTS == 0 and kill < KILLS:
            with operator():
                users.settle()

    with operator():
        users.settle()
        users.check_the_aftermath()
