"""How long the scheduler takes over one event, with the decisions that follow from it.

    python bench/scheduler_events.py                    # 5,000 nodes, 1,000 queues, 100,000 waiting gangs
    python bench/scheduler_events.py --fair-sharing

The cluster is full and stays full. Its queues are like those of `trainshed queue create`, all in one cohort. The
events are submissions, finished gangs and stopped victims; half of the queues are idle enough to have to reclaim.
"""

import argparse
import gc
import random
import statistics
import time
from collections import defaultdict

from trainshed.scheduler import Scheduler, events, specs
from trainshed.scheduler.effects import Admit, Evict

GPU = "nvidia.com/gpu"
GPUS_PER_NODE = 8
NODES_PER_RACK, RACKS_PER_BLOCK = 16, 8
# GPUs per pod and pods, by weight. Most jobs are small, and most GPUs go to the large ones.
SIZES = {(1, 1): 50, (2, 1): 15, (4, 1): 10, (8, 1): 13, (8, 2): 6, (8, 4): 4, (8, 8): 2}


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.random = random.Random(options.seed)
        self.scheduler = Scheduler(specs.Settings(fair_sharing=options.fair_sharing))
        self.now = self.submitted = self.preemptions = 0
        self.running: list[str] = []
        self.stopping: list[str] = []

    def configure(self) -> None:
        options, handle = self.options, self.scheduler.handle
        handle(events.TopologyUpserted(specs.TopologySpec("racks", ("block", "rack", specs.HOSTNAME))))
        handle(events.FlavorUpserted(specs.FlavorSpec("gpu", topology="racks" if options.topology else None)))
        for index in range(options.nodes):
            name, rack = f"node-{index:05}", index // NODES_PER_RACK
            labels = {"block": str(rack // RACKS_PER_BLOCK), "rack": str(rack), specs.HOSTNAME: name}
            devices = tuple(f"{name}-{gpu}" for gpu in range(GPUS_PER_NODE))
            allocatable = {GPU: GPUS_PER_NODE, "cpu": 128_000}
            handle(events.NodeUpserted(specs.NodeSpec(name, allocatable, labels, devices=devices)))
        quota = {GPU: specs.Quota(options.nodes * GPUS_PER_NODE // options.queues), "cpu": specs.Quota(10**15)}
        groups = (specs.ResourceGroup(tuple(quota), (specs.FlavorQuotas("gpu", quota),)),)
        policy = specs.PreemptionPolicy(specs.Preempt.LOWER_PRIORITY, specs.Preempt.ANY, specs.Preempt.LOWER_PRIORITY)
        for index in range(options.queues):
            handle(events.ClusterQueueUpserted(specs.ClusterQueueSpec(f"q{index}", "root", groups, preemption=policy)))
            handle(events.LocalQueueUpserted(specs.LocalQueueSpec("default", f"q{index}", f"q{index}")))

    def submission(self, queues: int) -> events.WorkloadUpserted:
        ((gpus, count),) = self.random.choices(list(SIZES), list(SIZES.values()))
        cpu = self.random.randint(1, 16_000 * gpus) if self.options.distinct else 8_000 * gpus
        wish = specs.TopologyRequest(required="rack") if self.options.topology and count > 1 else None
        pod_sets = (specs.PodSet("main", count, {GPU: gpus, "cpu": cpu}, topology=wish),)
        self.submitted += 1
        uid, queue = f"{self.submitted:08}", f"q{self.random.randrange(queues)}"
        (priority,) = self.random.choices((0, 1, 2), (30, 65, 5))
        return events.WorkloadUpserted(
            specs.WorkloadSpec(uid, "default", uid, queue, pod_sets, priority, self.now, placed=True)
        )

    def send(self, *batch: events.Event) -> float:
        self.now += 1
        start = time.process_time()
        self.scheduler.handle(events.TimePassed(self.now))
        for event in batch:
            self.scheduler.handle(event)
        effects = self.scheduler.schedule()
        elapsed = time.process_time() - start
        for effect in effects:
            if isinstance(effect, Admit):
                self.running.append(effect.uid)
            elif isinstance(effect, Evict):
                self.running.remove(effect.uid)
                self.stopping.append(effect.uid)
                self.preemptions += 1
        return elapsed

    def fill(self) -> float:
        busy = self.options.queues // 2
        elapsed = self.send(*(self.submission(busy) for _ in range(self.options.waiting + self.options.nodes * 2)))
        while self.stopping:
            victims, self.stopping = self.stopping, []
            elapsed += self.send(*map(events.GangStopped, victims))
        return elapsed

    def next_event(self) -> tuple[str, events.Event]:
        if self.stopping and self.random.random() < 0.7:
            return "stopped", events.GangStopped(self.stopping.pop(0))
        if self.random.random() < 0.5:
            return "submitted", self.submission(self.options.queues)
        return "finished", events.WorkloadFinished(self.running.pop(self.random.randrange(len(self.running))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"nodes": 5000, "queues": 1000, "waiting": 100_000, "events": 3000, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--fair-sharing", action="store_true")
    parser.add_argument("--topology", action=argparse.BooleanOptionalAction, default=True, help="gangs need one rack")
    parser.add_argument("--distinct", action="store_true", help="no two gangs ask for the same amount of cpu")
    gc.set_threshold(50_000, 20, 100)  # As in the server.
    bench = Bench(parser.parse_args())
    bench.configure()
    elapsed = bench.fill()
    print(f"filled in {elapsed:.1f} s: {len(bench.running)} running, {bench.submitted - len(bench.running)} waiting")
    gc.collect()
    bench.preemptions = 0
    times = defaultdict(list)
    for _ in range(bench.options.events):
        kind, event = bench.next_event()
        times[kind].append(1000 * bench.send(event))
    times["all"] = [each for some in times.values() for each in some]
    print(f"{bench.preemptions} preemptions; CPU time in ms")
    print(f"{'event':10} {'count':>6} {'median':>8} {'p99':>8} {'max':>8}")
    for kind, some in times.items():
        p99 = sorted(some)[len(some) * 99 // 100]
        print(f"{kind:10} {len(some):6} {statistics.median(some):8.2f} {p99:8.2f} {max(some):8.2f}")


if __name__ == "__main__":
    main()
