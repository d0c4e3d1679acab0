"""A pool that grows and shrinks: its rules, and its machines."""

from enum import StrEnum

from msgspec import Struct, structs

from trainshed.scheduler.specs import HOSTNAME, Amounts, FlavorSpec, Labels, NodeSpec

FIRST_PAUSE = 10
"""Seconds without launches after one failure. Each further failure in a row doubles it."""


class Stage(StrEnum):
    STARTING = "Starting"
    """Launched. Its node is not yet there, or not yet fit for work."""
    BUSY = "Busy"
    IDLE = "Idle"
    CLOSED = "Closed"
    """Its node is to take no new work. Once that has taken hold, the machine is looked at again."""
    LOST = "Lost"
    """Its node has stopped answering."""
    RECLAIMED = "Reclaimed"
    """The cloud has given notice. Its gangs are preempted."""
    ENDING = "Ending"
    """It is to be ended, or has stopped. Any gangs are preempted. It counts until it leaves the fleet."""


class Machine(Struct, frozen=True):
    name: str
    since: int
    """When it reached its stage."""
    stage: Stage = Stage.STARTING
    node: str | None = None
    silent: bool = False
    """Its node is not ready."""
    occupied: bool = False
    """Pods that this scheduler did not place run there, besides those that every node has."""

    def moved(self, stage: Stage, now: int) -> Machine:
        return self if stage is self.stage else structs.replace(self, stage=stage, since=now)


class Failure(Struct, frozen=True):
    error: str
    at: int
    in_a_row: int


class ProvisionerSpec(Struct, frozen=True):
    pool: str
    shape: Amounts
    """What one machine offers."""
    labels: Labels
    """Of its nodes. The pool grows for work in a flavor that has some of these, and no others."""
    minimum: int = 0
    maximum: int = 5
    idle_timeout: int = 1200
    startup_timeout: int = 1200
    longest_pause: int = 600

    def serves(self, flavor: FlavorSpec) -> bool:
        return bool(flavor.node_labels) and flavor.node_labels.items() <= self.labels.items()

    def node(self, name: str, allocatable: Amounts) -> NodeSpec:
        return NodeSpec(name, allocatable, {HOSTNAME: name, **self.labels})


class Fleet(Struct, frozen=True):
    spec: ProvisionerSpec
    machines: tuple[Machine, ...] = ()
    failure: Failure | None = None
    """It stands until a machine that was launched after it has joined."""
    measured: Amounts | None = None
    """What an idle machine really had free. A shape that promises more would buy machines that nothing fits."""

    @property
    def shape(self) -> Amounts:
        return self.measured or self.spec.shape

    @property
    def retry_at(self) -> int:
        if self.failure is None:
            return 0
        return self.failure.at + min(FIRST_PAUSE << min(self.failure.in_a_row - 1, 30), self.spec.longest_pause)

    def paused(self, now: int) -> bool:
        return self.failure is not None and now < self.retry_at

    def failed(self, error: str, now: int) -> Fleet:
        """What goes wrong during a pause belongs to the failure that began it."""
        if self.paused(now):
            return self
        return structs.replace(self, failure=Failure(error, now, self.failure.in_a_row + 1 if self.failure else 1))

    def doomed_nodes(self) -> list[str]:
        return [m.node for m in self.machines if m.node and m.stage in (Stage.RECLAIMED, Stage.ENDING)]


class Scaling(Struct, frozen=True):
    fleet: Fleet
    """With each machine at the stage that it has reached, or is to be brought to."""
    launch: int
    due: int | None
    """When the passing of time alone may next change the answer."""
