"""Decides order, quota, placement and victims. Events in, effects out; no I/O, clock or chance.

`specs`, `events`, `effects`, `reasons` and `reports` are its vocabulary, and `Scheduler` is its one door.
"""

from trainshed.scheduler import effects, events, reasons, reports, specs
from trainshed.scheduler.core import Scheduler

__all__ = ["Scheduler", "effects", "events", "reasons", "reports", "specs"]
