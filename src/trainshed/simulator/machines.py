"""A cloud in which every launch succeeds, and every machine takes the same time to boot."""

from collections import deque
from itertools import count

from msgspec.structs import replace

from trainshed.api import keys
from trainshed.scheduler import Scheduler, events
from trainshed.scheduler.fleets import Fleet, Machine, Stage
from trainshed.simulator.site import Site


class Cloud:
    def __init__(self, site: Site, scheduler: Scheduler, boot_time: int, now: int) -> None:
        self._site, self._scheduler, self._boot_time = site, scheduler, boot_time
        self._fleets: dict[str, Fleet] = {}
        self._names = count(1)
        self.booting: deque[tuple[int, str, str]] = deque()
        """When each machine will be up, its pool and its name."""
        self.due: int | None = None
        """When a machine will have been idle for long enough."""
        self.capacity = [(now, site.gpus)]
        """From each time on, the GPUs that are paid for: a machine counts from its launch."""
        for fleet in site.fleets:
            self._report(fleet, now)

    def boot(self, now: int) -> None:
        while self.booting and self.booting[0][0] <= now:
            _, pool, name = self.booting.popleft()
            fleet = self._fleets[pool]
            if any(machine.name == name for machine in fleet.machines):
                self._scheduler.handle(events.NodeUpserted(self._site.node_of(fleet, name)))
                machines = tuple(replace(m, node=name) if m.name == name else m for m in fleet.machines)
                self._report(replace(fleet, machines=machines), now)

    def scale(self, now: int) -> bool:
        """Do as the scheduler says, and return whether that changed anything."""
        if not self._fleets:
            return False
        scalings, changed = self._scheduler.scale(), False
        self.due = min((scaling.due for scaling in scalings.values() if scaling.due is not None), default=None)
        for pool, scaling in scalings.items():
            launched = [Machine(f"{pool}-machine-{next(self._names)}", since=now) for _ in range(scaling.launch)]
            self.booting += [(now + self._boot_time, pool, machine.name) for machine in launched]
            before = set(self._fleets[pool].machines)
            for machine in scaling.fleet.machines:
                if machine not in before:
                    self._update_node(scaling.fleet, machine)
            kept = [machine for machine in scaling.fleet.machines if machine.stage is not Stage.ENDING]
            fleet = replace(scaling.fleet, machines=(*kept, *launched))
            if fleet != self._fleets[pool]:
                self._report(fleet, now)
                changed = True
        return changed

    def _update_node(self, fleet: Fleet, machine: Machine) -> None:
        if machine.node and machine.stage is Stage.ENDING:
            self._scheduler.handle(events.NodeRemoved(machine.node))
        elif machine.node:
            node = replace(self._site.node_of(fleet, machine.node), schedulable=machine.stage is not Stage.CLOSED)
            self._scheduler.handle(events.NodeUpserted(node))

    def _report(self, fleet: Fleet, now: int) -> None:
        self._fleets[fleet.spec.pool] = fleet
        self._scheduler.handle(events.FleetChanged(fleet))
        rented = sum(len(each.machines) * each.shape.get(keys.GPU, 0) for each in self._fleets.values())
        if (gpus := self.capacity[0][1] + rented) != self.capacity[-1][1]:
            self.capacity.append((now, gpus))
