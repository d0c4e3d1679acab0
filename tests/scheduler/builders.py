"""Specs with short defaults, and a cluster that plays the controllers and checks the invariants after every step."""

from msgspec import structs

from tests.scheduler.recount import Recount
from trainshed.scheduler import Scheduler, events, specs
from trainshed.scheduler.effects import Admit, Evict
from trainshed.scheduler.specs import Preempt

GPU = "nvidia.com/gpu"
GPUS = specs.Cell("default", GPU)
PLENTY = 10**15
SHARING = specs.PreemptionPolicy(Preempt.LOWER_PRIORITY, Preempt.ANY, Preempt.LOWER_PRIORITY)
PEACEFUL = specs.PreemptionPolicy()


def quotas(gpus, *, cpu=PLENTY, **limits):
    """One resource group. `gpus` is a number, or a number for each flavor."""
    flavors = gpus if isinstance(gpus, dict) else {"default": gpus}
    listed = (
        specs.FlavorQuotas(flavor, {GPU: specs.Quota(nominal, **limits), "cpu": specs.Quota(cpu)})
        for flavor, nominal in flavors.items()
    )
    return (specs.ResourceGroup((GPU, "cpu"), tuple(listed)),)


def pods(gpus, count=1, *, cpus=0, name="main", **fields):
    return specs.PodSet(name, count, {GPU: gpus, "cpu": cpus * 1000}, **fields)


def node(name, gpus, *, cpus=64, labels=None, **fields):
    devices = tuple(f"{name}/{index}" for index in range(gpus))
    labels = {specs.HOSTNAME: name, **(labels or {})}
    return specs.NodeSpec(name, {GPU: gpus, "cpu": cpus * 1000}, labels, devices=devices, **fields)


class Cluster:
    def __init__(self, **settings):
        self.settings = specs.Settings(**settings)
        self.scheduler = Scheduler(self.settings)
        self.world = Recount(self.settings)
        self.effects = []
        self.send(events.TimePassed(1000), events.FlavorUpserted(specs.FlavorSpec("default")))

    @property
    def now(self):
        return self.world.now

    def send(self, *batch):
        for event in batch:
            self.scheduler.handle(event)
            self.world.hear(event)
        effects = self.scheduler.schedule(max_cycles=2000)
        assert not self.scheduler.busy, "the scheduler does not settle"
        self.world.check(self.scheduler, effects)
        self.effects += effects

    def restart(self, *, remember_preemptors=True):
        self.scheduler = Scheduler(self.settings)
        for event in self.world.replay(remember_preemptors):
            self.scheduler.handle(event)
        self.send()

    def nodes(self, *sizes, **fields):
        self.send(*(events.NodeUpserted(node(f"n{i}", gpus, **fields)) for i, gpus in enumerate(sizes)))

    def edit_node(self, name, **fields):
        self.send(events.NodeUpserted(structs.replace(self.world.nodes[name], **fields)))

    def cohort(self, name, gpus=0, **fields):
        self.send(events.CohortUpserted(specs.CohortSpec(name, groups=quotas(gpus, cpu=0), **fields)))

    def queue(self, name, gpus, *, cohort="root", preemption=SHARING, **fields):
        groups = gpus if isinstance(gpus, tuple) else quotas(gpus)
        spec = specs.ClusterQueueSpec(name, cohort, groups, preemption=preemption, **fields)
        self.send(events.ClusterQueueUpserted(spec), events.LocalQueueUpserted(specs.LocalQueueSpec("ns", name, name)))

    def edit_queue(self, name, **fields):
        self.send(events.ClusterQueueUpserted(structs.replace(self.world.queues[name], **fields)))

    def spec(self, name, queue, *pod_sets, placed=True, **fields):
        """A number stands for one pod with that many GPUs."""
        pod_sets = tuple(pods(p) if isinstance(p, int) else p for p in pod_sets)
        return specs.WorkloadSpec(name, "ns", name, queue, pod_sets, created=self.now, placed=placed, **fields)

    def submit(self, name, queue, *pod_sets, **fields):
        self.wait(1)
        self.send(events.WorkloadUpserted(self.spec(name, queue, *pod_sets, **fields)))

    def edit(self, name, **fields):
        self.send(events.WorkloadUpserted(structs.replace(self.world.workloads[name], **fields)))

    def wait(self, seconds):
        self.send(events.TimePassed(self.now + seconds))

    def report(self, name, *, saved_ago=None, left=None):
        saved_at = None if saved_ago is None else self.now - saved_ago
        self.send(events.ProgressReported(name, saved_at, None if left is None else self.now + left))

    def stop(self, *names):
        self.send(*map(events.GangStopped, names))

    def finish(self, *names):
        self.send(*map(events.WorkloadFinished, names))

    @property
    def running(self):
        return self.world.admissions.keys() - self.world.evicting.keys()

    @property
    def evicting(self):
        return set(self.world.evicting)

    @property
    def evictions(self):
        return [effect for effect in self.effects if isinstance(effect, Evict)]

    @property
    def started(self):
        return [effect.uid for effect in self.effects if isinstance(effect, Admit)]

    def places(self, name, pod_set=0):
        return [place.node for place in self.world.admissions[name].pod_sets[pod_set].places]

    def reason(self, name):
        return self.scheduler.why(name).reason
