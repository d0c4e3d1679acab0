"""How many machines each pool should launch, and which it should give back.

`Scheduler.scale` changes nothing. Its caller makes the world match the answer, and reports the fleet back:

    scheduler.handle(FleetChanged(Fleet(ProvisionerSpec("spot", shape, labels))))
    ...
    scheduler.schedule()
    for pool, scaling in scheduler.scale().items():
        machines = [Machine(fresh_name(), since=now) for _ in range(scaling.launch)]
        for machine in scaling.fleet.machines:
            if machine.stage is Stage.ENDING:
                ...  # End it, and send NodeRemoved if it has a node.
                continue
            if machine.node:
                ...  # Send NodeUpserted, schedulable unless the stage is CLOSED or RECLAIMED.
            machines.append(machine)
        scheduler.handle(FleetChanged(replace(scaling.fleet, machines=tuple(machines))))

When a machine has booted, send `NodeUpserted(spec.node(name, shape))` and the fleet with that machine's `node` set.
If the flavor has a `pool`, the node needs it too.
When a launch fails, send `fleet.failed(error, now)`. When the cloud takes a machine back, send it as RECLAIMED.
Ask again after any change, at `scaling.due`, and after closing a machine.
"""

from collections.abc import Iterable, Iterator

from msgspec import structs

from trainshed.scheduler.fleets import Fleet, Machine, ProvisionerSpec, Scaling, Stage
from trainshed.scheduler.forecast import Forecast, forecast, stand_in
from trainshed.scheduler.matching import untolerated
from trainshed.scheduler.nodes import Node
from trainshed.scheduler.state import State

_SERVING = (Stage.STARTING, Stage.BUSY, Stage.IDLE, Stage.CLOSED)


def scale(state: State, observed: Iterable[Fleet]) -> dict[str, Scaling]:
    fleets = reviewed(state, observed)
    expected = forecast(state, fleets)
    return {pool: _scaling(state, fleet, expected) for pool, fleet in sorted(fleets.items())}


def reviewed(state: State, observed: Iterable[Fleet] = ()) -> dict[str, Fleet]:
    """The fleets, with each machine at the stage that its node shows it to have reached."""
    fleets = state.fleets | {fleet.spec.pool: fleet for fleet in observed}
    return {pool: _review(state, fleet) for pool, fleet in fleets.items()}


def _review(state: State, fleet: Fleet) -> Fleet:
    spec, now = fleet.spec, state.now
    machines = []
    for machine in fleet.machines:
        node = _node_of(state, machine)
        stage = _stage(spec, machine, node, now)
        if machine.stage is Stage.STARTING and stage is Stage.ENDING:
            fleet = fleet.failed(f"machine {machine.name} did not join in time: {_unfit(spec, machine, node)}", now)
        elif machine.stage is Stage.STARTING is not stage and fleet.failure and fleet.failure.at < machine.since:
            fleet = structs.replace(fleet, failure=None)
        if node and stage is Stage.IDLE and not _unfit(spec, machine, node):
            offered, used = node.spec.allocatable, node.spec.used_by_others
            fleet = structs.replace(fleet, measured={r: max(0, n - used.get(r, 0)) for r, n in offered.items()})
        machines.append(machine.moved(stage, now))
    if fleet.failure and now > fleet.retry_at + 2 * spec.startup_timeout:
        fleet = structs.replace(fleet, failure=None)  # Nothing has been tried for so long that it says nothing.
    return structs.replace(fleet, machines=tuple(machines))


def _node_of(state: State, machine: Machine) -> Node | None:
    node = state.nodes.by_name.get(machine.node) if machine.node else None
    return node if node and node.exists else None


def _stage(spec: ProvisionerSpec, machine: Machine, node: Node | None, now: int) -> Stage:
    stage, overdue = machine.stage, now >= machine.since + spec.startup_timeout
    in_use = node is not None and (bool(node.tenants) or machine.occupied)
    if stage is Stage.ENDING:
        return stage
    if stage is Stage.RECLAIMED:
        return stage if in_use else Stage.ENDING
    if stage is Stage.STARTING and not (node and node.tenants) and _unfit(spec, machine, node):
        return Stage.ENDING if overdue else stage
    if node is None or machine.silent:
        return Stage.ENDING if stage is Stage.LOST and overdue else Stage.LOST
    if in_use:
        return Stage.BUSY
    return stage if stage is Stage.CLOSED else Stage.IDLE


def _unfit(spec: ProvisionerSpec, machine: Machine, node: Node | None) -> str:
    """What keeps it from the work that it was launched for. A node is often ready before its GPUs are."""
    if node is None:
        return "no node has registered for it"
    if machine.silent:
        return f"node {node.name} is not ready"
    for key, value in spec.labels.items():
        if node.spec.labels.get(key) != value:
            return f"node {node.name} lacks the label {key}={value}"
    if taint := untolerated(node.spec.taints, ()):
        return f"node {node.name} has the taint {taint.key}"
    for resource, amount in spec.shape.items():
        # Only devices have a domain in their name. Of cpu and memory, every node keeps some for itself.
        if "/" in resource and (offered := node.spec.allocatable.get(resource, 0)) < amount:
            return f"node {node.name} offers {offered} of {resource}, not {amount}"
    return ""


def _scaling(state: State, fleet: Fleet, expected: Forecast) -> Scaling:
    spec, now = fleet.spec, state.now
    serving = [machine for machine in fleet.machines if machine.stage in _SERVING]
    left = len(serving)
    stages: dict[str, Stage] = {}
    for machine in sorted(serving, key=lambda machine: (machine.stage is not Stage.CLOSED, machine.since)):
        needed = not expected.needed.isdisjoint((machine.node, stand_in(spec.pool, machine.name)))
        stage, expired = machine.stage, now >= machine.since + spec.idle_timeout
        if stage is Stage.CLOSED and (needed or left <= spec.minimum):
            stages[machine.name] = Stage.IDLE
        elif stage is Stage.CLOSED:
            node = _node_of(state, machine)
            stages[machine.name] = stage if node and node.spec.schedulable else Stage.ENDING
            left -= 1
        elif stage is Stage.STARTING and left > spec.maximum and not needed and not machine.node:
            stages[machine.name] = Stage.ENDING
            left -= 1
        elif stage is Stage.IDLE and not needed and left > (spec.minimum if expired else spec.maximum):
            stages[machine.name] = Stage.CLOSED
            left -= 1
    wanted = max(expected.launch[spec.pool], min(spec.minimum - left, spec.maximum - len(fleet.machines)))
    machines = tuple(machine.moved(stages.get(machine.name, machine.stage), now) for machine in fleet.machines)
    fleet = structs.replace(fleet, machines=machines)
    due = min((time for time in _deadlines(fleet) if time > now), default=None)
    return Scaling(fleet, 0 if fleet.paused(now) else wanted, due)


def _deadlines(fleet: Fleet) -> Iterator[int]:
    yield fleet.retry_at
    for machine in fleet.machines:
        if machine.stage is Stage.IDLE:
            yield machine.since + fleet.spec.idle_timeout
        elif machine.stage in (Stage.STARTING, Stage.LOST):
            yield machine.since + fleet.spec.startup_timeout
