"""A pool's machines, between its status and the scheduler."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from trainshed.api import duration, quantity
from trainshed.api.models.provisioner import LaunchFailure, MachineStatus, Provisioner, ProvisionerStatus
from trainshed.api.objects import Json, dig, is_deleting, name_of, seconds_of, timestamp
from trainshed.scheduler.fleets import FIRST_PAUSE, Failure, Fleet, Machine, ProvisionerSpec, Stage
from trainshed.translate import amounts, pools

LONGEST_PAUSE = "10m"
PROVISIONING = "Provisioning"
"""The condition of a pool that has a provisioner."""


def settings_of(pool: Json) -> Provisioner | None:
    settings = dig(pool, "spec", "provisioner")
    return msgspec.convert(settings, Provisioner) if settings else None


def status_of(pool: Json) -> ProvisionerStatus:
    return msgspec.convert(dig(pool, "status", "provisioner", default={}), ProvisionerStatus)


def working_fleet(pool: Json) -> Fleet | None:
    """None unless a controller looks after it, so that nobody is told to wait for machines that never come."""
    settings = settings_of(pool)
    return fleet(pool, settings) if settings and status_of(pool).location == settings.location else None


def fleet(pool: Json, settings: Provisioner) -> Fleet:
    status = status_of(pool)
    machines = tuple(map(_machine, status.machines or ()))
    if status.observed_generation != pool["metadata"].get("generation"):
        return Fleet(_spec(pool, settings), machines)  # The edit may be the cure.
    failed = status.failure
    failure = Failure(failed.error, int(seconds_of(failed.at)), failed.in_a_row) if failed else None
    return Fleet(_spec(pool, settings), machines, failure, amounts.parse(status.measured) or None)


def status(pool: Json, settings: Provisioner, fleet: Fleet, requested: Sequence[str]) -> Json:
    counts, failure = Counter(machine.stage for machine in fleet.machines), fleet.failure
    written = ProvisionerStatus(
        counts={stage.value: counts[stage] for stage in Stage if counts[stage]},
        machines=[MachineStatus(m.name, m.stage.value, timestamp(m.since), m.node) for m in fleet.machines],
        requested=list(requested),
        failure=LaunchFailure(failure.error, timestamp(failure.at), failure.in_a_row) if failure else None,
        measured={resource: quantity.render(n, resource) for resource, n in (fleet.measured or {}).items()},
        observed_generation=pool["metadata"].get("generation"),
        location=settings.location,
    )
    document = {key: value for key, value in msgspec.to_builtins(written).items() if value}
    for machine in document.get("machines", ()):
        if machine["node"] is None:
            del machine["node"]
    return document


def _spec(pool: Json, settings: Provisioner) -> ProvisionerSpec:
    going = is_deleting(pool)
    return ProvisionerSpec(
        name_of(pool),
        amounts.parse(settings.node_shape.resources),
        {"kubernetes.io/os": "linux", **(settings.node_shape.labels or {}), **pools.node_labels(pool)},
        minimum=0 if going else settings.min_instances,
        maximum=0 if going else settings.max_instances,
        idle_timeout=int(duration.parse(settings.idle_timeout)),
        startup_timeout=int(duration.parse(settings.startup_timeout)),
        longest_pause=max(FIRST_PAUSE, int(duration.parse(settings.launch_error_timeout or LONGEST_PAUSE))),
    )


def _machine(status: MachineStatus) -> Machine:
    stage = Stage(status.state)
    silent = stage in (Stage.STARTING, Stage.LOST)
    return Machine(status.name, int(seconds_of(status.since)), stage, status.node, silent)
