"""The scaling decision, on the scheduler alone. The cluster recounts every total after each step."""

from itertools import count

import pytest
from msgspec.structs import replace

from tests.scheduler.builders import GPU, PEACEFUL, SHARING, Cluster, pods, quotas
from trainshed.scheduler import events, specs
from trainshed.scheduler.effects import Reclaimed
from trainshed.scheduler.fleets import Fleet, Machine, ProvisionerSpec, Stage
from trainshed.scheduler.reasons import Growth, NoQuota

IDLE, STARTUP = 60, 1200


class Cloud(Cluster):
    """Carries out the decisions."""

    def __init__(self):
        super().__init__()
        self.fleets, self.refusing, self.serial = {}, set(), count()

    def pool(self, name, gpus=8, maximum=4, *, quota=None, fallback=(), preemption=PEACEFUL, queue=None, **fields):
        shape, labels = {GPU: gpus, "cpu": 64_000}, {"pool": name}
        spec = ProvisionerSpec(name, shape, labels, maximum=maximum, idle_timeout=IDLE, **fields)
        self.send(events.FlavorUpserted(specs.FlavorSpec(name, labels)))
        self.report(Fleet(spec))
        groups = quotas(dict.fromkeys((name, *fallback), quota or gpus * maximum))
        self.queue(name, groups, cohort=None, preemption=preemption, **(queue or {}))

    def report(self, fleet):
        self.fleets[fleet.spec.pool] = fleet
        self.send(events.FleetChanged(fleet))

    def edit_machine(self, name, **fields):
        fleet = next(f for f in self.fleets.values() if any(m.name == name for m in f.machines))
        machines = tuple(replace(m, **fields) if m.name == name else m for m in fleet.machines)
        self.report(replace(fleet, machines=machines))

    def scale(self, after=0):
        """Returns how many were asked for, by pool."""
        self.wait(after)
        decided = self.scheduler.scale()
        for pool, scaling in decided.items():
            fleet, machines = scaling.fleet, []
            for machine in fleet.machines:
                if machine.stage is not Stage.ENDING:
                    machines.append(machine)
                if machine.node and machine.stage is Stage.ENDING:
                    self.send(events.NodeRemoved(machine.node))
                elif machine.node:
                    self.edit_node(machine.node, schedulable=machine.stage not in (Stage.CLOSED, Stage.RECLAIMED))
            if scaling.launch and pool in self.refusing:
                fleet = fleet.failed("no capacity", self.now)
            else:
                machines += [Machine(f"m{next(self.serial)}", self.now) for _ in range(scaling.launch)]
            self.report(replace(fleet, machines=tuple(machines)))
        return {pool: scaling.launch for pool, scaling in decided.items() if scaling.launch}

    def boot(self, *names, **offers):
        for name in names:
            spec = next(f.spec for f in self.fleets.values() if any(m.name == name for m in f.machines))
            self.edit_machine(name, node=name)
            self.send(events.NodeUpserted(spec.node(name, spec.shape | offers)))

    @property
    def stages(self):
        return {m.name: m.stage for fleet in self.fleets.values() for m in fleet.machines}


@pytest.fixture
def cloud():
    return Cloud()


def test_determineds_worked_example(cloud):
    cloud.pool("gpu", gpus=4, maximum=5)
    cloud.submit("running", "gpu", 4)
    cloud.scale()
    cloud.boot("m0")
    cloud.submit("three", "gpu", 3)
    cloud.scale()
    cloud.submit("eight", "gpu", pods(4, 2))
    cloud.submit("six", "gpu", 6)

    assert cloud.stages == {"m0": Stage.BUSY, "m1": Stage.STARTING}
    assert cloud.scale() == {"gpu": 2}
    assert cloud.reason("six").growth is Growth.NEVER


@pytest.mark.parametrize(("sizes", "machines"), [((5, 5, 5), 3), ((5, 3, 5, 3), 2), ((1,) * 9, 2), ((8,) * 6, 4)])
def test_gangs_are_packed_and_not_added_up(cloud, sizes, machines):
    cloud.pool("gpu")
    for number, gpus in enumerate(sizes):
        cloud.submit(f"job{number}", "gpu", gpus)

    assert cloud.scale() == {"gpu": machines}
    assert cloud.scale() == {}


def test_free_room_on_a_ready_machine_is_used_first(cloud):
    cloud.pool("gpu")
    cloud.submit("half", "gpu", 4)
    cloud.scale()
    cloud.boot("m0")
    cloud.submit("gang", "gpu", pods(4, 3))

    assert cloud.scale() == {"gpu": 1}


def test_a1_an_empty_pool_grows_by_exactly_what_the_gang_needs(cloud):
    cloud.pool("gpu")
    assert cloud.scheduler.never_fits(cloud.spec("gang", "gpu", pods(8, 2))) is None
    assert cloud.scheduler.preview(cloud.spec("gang", "gpu", pods(8, 2))).reason.growth is Growth.STARTING
    cloud.submit("gang", "gpu", pods(8, 2))

    assert cloud.scale() == {"gpu": 2}
    assert cloud.scale(after=100) == {}
    cloud.boot("m0")
    assert cloud.scale() == cloud.scale(after=200) == {}
    assert cloud.stages == {"m0": Stage.IDLE, "m1": Stage.STARTING}
    assert (cloud.reason("gang").growth, cloud.reason("gang").count) == (Growth.STARTING, 1)

    cloud.boot("m1")
    assert cloud.running == {"gang"}


def test_a2_no_machine_is_bought_that_nobody_could_use(cloud):
    cloud.pool("gpu", maximum=2, quota=15)
    cloud.submit("over-quota", "gpu", pods(8, 2))
    cloud.submit("too-wide", "gpu", 9)
    cloud.submit("too-many", "gpu", pods(5, 3))
    cloud.submit("elsewhere", "gpu", pods(1, node_selector={"zone": "moon"}))

    assert cloud.scale() == {}
    assert isinstance(cloud.reason("over-quota"), NoQuota)
    assert cloud.reason("too-wide").growth is cloud.reason("too-many").growth is Growth.NEVER
    assert cloud.scheduler.never_fits(cloud.spec("again", "gpu", pods(5, 3))).growth is Growth.NEVER


@pytest.mark.parametrize("limit", [{"quota": 16}, {"queue": {"limits": specs.Limits(max_running=2)}}])
def test_a2_quota_and_caps_are_counted_down_the_queue(cloud, limit):
    cloud.pool("gpu", **limit)
    cloud.submit("first", "gpu", 8)
    cloud.submit("second", "gpu", 8)
    cloud.submit("urgent", "gpu", 8, priority=1)

    assert cloud.scale() == {"gpu": 2}
    assert [cloud.reason(name).growth for name in ("urgent", "first", "second")] == [
        Growth.STARTING,
        Growth.STARTING,
        Growth.NO_QUOTA,
    ]


def test_nothing_is_bought_for_jobs_behind_a_strict_head(cloud):
    cloud.pool("gpu", queue={"strategy": specs.Strategy.STRICT_FIFO})
    cloud.submit("head", "gpu", 9)
    cloud.submit("behind", "gpu", 1)

    assert cloud.scale() == {}


def test_a_gang_that_needs_both_victims_and_a_machine_gets_both(cloud):
    cloud.pool("gpu", maximum=2, preemption=SHARING)
    cloud.submit("low", "gpu", 8)
    cloud.scale()
    cloud.boot("m0")
    cloud.submit("high", "gpu", pods(8, 2), priority=1)

    assert cloud.scale() == {"gpu": 1}
    assert cloud.running == {"low"}
    assert cloud.reason("high").growth is Growth.STARTING
    cloud.boot("m1")
    assert cloud.evicting == {"low"}


def test_a3_launches_back_off_and_the_job_has_the_error(cloud):
    cloud.pool("gpu", longest_pause=40)
    cloud.refusing.add("gpu")
    cloud.submit("job", "gpu", 8)

    assert [second for second in range(120) if cloud.scale(after=1)] == [0, 10, 30, 70, 110]
    assert (cloud.reason("job").growth, cloud.reason("job").error) == (Growth.FAILING, "no capacity")

    cloud.refusing.clear()
    cloud.scale(after=40)
    cloud.boot("m0")
    cloud.scale()
    assert cloud.fleets["gpu"].failure is None


def test_a3_the_next_pool_grows_when_launches_fail(cloud):
    cloud.pool("steady")
    cloud.pool("spot", fallback=["steady"])
    cloud.refusing.add("spot")
    cloud.submit("job", "spot", pods(8, 2))

    assert cloud.scale() == {"spot": 2}
    assert cloud.scale() == {"steady": 2}
    assert cloud.scale(after=100) == {}
    cloud.boot("m0", "m1")
    assert cloud.running == {"job"}


def test_a3_a_machine_that_never_becomes_fit_is_ended_and_the_next_pool_grows(cloud):
    cloud.pool("steady")
    cloud.pool("spot", fallback=["steady"])
    cloud.submit("job", "spot", pods(8, 2))
    cloud.scale()
    cloud.boot("m0", **{GPU: 0})

    assert cloud.scale(after=STARTUP - 1) == {}
    assert cloud.scale(after=1) == {"steady": 2}
    assert cloud.stages.keys() == {"m2", "m3"}
    assert cloud.fleets["spot"].failure.error.endswith("node m0 offers 0 of nvidia.com/gpu, not 8")


def idle_machine(cloud, **fields):
    cloud.pool("gpu", **fields)
    cloud.submit("earlier", "gpu", 8)
    cloud.scale()
    cloud.boot("m0")
    cloud.finish("earlier")
    cloud.scale()


def test_an_idle_machine_is_closed_and_only_then_ended(cloud):
    idle_machine(cloud)
    assert cloud.scheduler.scale()["gpu"].due == cloud.now + IDLE

    for after, stages in ((IDLE - 1, {"m0": Stage.IDLE}), (1, {"m0": Stage.CLOSED}), (0, {})):
        cloud.scale(after)
        assert cloud.stages == stages


def test_a4_a_job_placed_while_its_machine_is_being_closed_keeps_it(cloud):
    idle_machine(cloud)
    cloud.wait(IDLE)
    cloud.report(cloud.scheduler.scale()["gpu"].fleet)
    assert cloud.scheduler.scale()["gpu"].fleet.machines[0].stage is Stage.CLOSED, "its node is still open"

    cloud.submit("job", "gpu", 8)
    cloud.edit_node("m0", schedulable=False)
    cloud.scale()

    assert (cloud.stages, cloud.running) == ({"m0": Stage.BUSY}, {"job"})


def test_a4_a_closed_machine_opens_again_for_a_job_that_arrives(cloud):
    idle_machine(cloud)
    cloud.scale(after=IDLE)
    cloud.submit("job", "gpu", 8)

    assert cloud.scale() == {}
    assert cloud.places("job") == ["m0"]


def test_the_minimum_is_launched_and_kept(cloud):
    cloud.pool("gpu", minimum=1)
    assert cloud.scale() == {"gpu": 1}
    cloud.submit("gang", "gpu", pods(8, 2))
    assert cloud.scale() == {"gpu": 1}
    cloud.boot("m0", "m1")
    cloud.finish("gang")

    for _ in range(4):
        cloud.scale(after=IDLE)
    assert list(cloud.stages.values()) == [Stage.IDLE]


def test_a_lower_maximum_takes_idle_machines_at_once_and_never_a_busy_one(cloud):
    cloud.pool("gpu")
    for name in "abc":
        cloud.submit(name, "gpu", 8)
    cloud.scale()
    cloud.boot("m0", "m1", "m2")
    cloud.finish("c")
    cloud.report(replace(cloud.fleets["gpu"], spec=replace(cloud.fleets["gpu"].spec, maximum=1)))

    assert cloud.scale() == cloud.scale() == {}
    assert cloud.stages == {"m0": Stage.BUSY, "m1": Stage.BUSY}


def test_a_shape_that_promises_too_much_is_corrected_by_the_first_machine(cloud):
    cloud.pool("gpu")
    cloud.submit("job", "gpu", pods(8, cpus=64))
    cloud.scale()
    cloud.boot("m0", cpu=63_500)

    assert [cloud.scale(after=IDLE) for _ in range(4)] == [{}] * 4
    assert cloud.stages == {}
    assert cloud.reason("job").growth is Growth.NEVER


def test_a_reclaimed_machine_preempts_its_gang_and_is_replaced(cloud):
    cloud.pool("gpu")
    cloud.submit("gang", "gpu", pods(8, 2))
    cloud.scale()
    cloud.boot("m0", "m1")

    cloud.edit_machine("m1", stage=Stage.RECLAIMED)
    cloud.scale()
    assert [eviction.cause for eviction in cloud.evictions] == [Reclaimed("gpu", "m1")]
    assert cloud.stages["m1"] is Stage.RECLAIMED

    cloud.stop("gang")
    assert cloud.scale() == {"gpu": 1}
    assert cloud.stages == {"m0": Stage.IDLE, "m2": Stage.STARTING}


def test_a_machine_whose_node_stays_silent_is_ended(cloud):
    idle_machine(cloud, minimum=1)
    cloud.edit_machine("m0", silent=True)

    assert cloud.scale() == {"gpu": 1}
    assert cloud.stages["m0"] is Stage.LOST
    cloud.scale(after=STARTUP)
    assert "m0" not in cloud.stages
