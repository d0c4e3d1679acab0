"""Decides order, quota, placement and victims. Events in, effects out; no I/O, clock or chance.

`specs`, `fleets`, `events`, `effects`, `reasons` and `reports` are its vocabulary, and `Scheduler` is its one door.
"""

from trainshed.scheduler import effects, events, fleets, reasons, reports, specs
from trainshed.scheduler.core import Scheduler

__all__ = ["Scheduler", "effects", "events", "fleets", "reasons", "reports", "specs"]
