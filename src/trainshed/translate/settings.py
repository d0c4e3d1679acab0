"""Kueue's Configuration as the scheduler's settings."""

import math
from fractions import Fraction

from trainshed.api import keys
from trainshed.api.configuration import Configuration
from trainshed.scheduler.specs import FairStrategy, Settings, UsageDecay


def settings(configuration: Configuration) -> Settings:
    fair, usage = configuration.fair_sharing, configuration.admission_fair_sharing
    decay = None
    if usage:
        weights = {resource: Fraction(str(weight)) for resource, weight in usage.resource_weights.items()}
        decay = UsageDecay(math.ceil(usage.half_life_seconds), math.ceil(usage.sampling_interval_seconds), weights)
    strategies = tuple(map(FairStrategy, fair.preemption_strategies)) if fair else ()
    ours = configuration.trainshed
    return Settings(
        fair_sharing=bool(fair),
        fair_strategies=strategies,
        usage_decay=decay,
        gpu=keys.GPU,
        spare_work=ours.least_loss_victims,
        reserve_after=math.ceil(ours.reserve_after_seconds) if ours.reservations else None,
    )
