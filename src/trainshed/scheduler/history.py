"""A LocalQueue's decayed past usage, which orders the workloads of a usage-based ClusterQueue."""

import math
from collections import Counter
from fractions import Fraction

from trainshed.scheduler.quota import Usage
from trainshed.scheduler.specs import Amounts, UsageDecay

# One sample of one GPU adds far less than a thousandth when the half-life is days.
_FINE = 10**6


class History:
    def __init__(self, consumed: Amounts | None = None) -> None:
        self._fine = {resource: amount * _FINE for resource, amount in (consumed or {}).items()}

    def __bool__(self) -> bool:
        return bool(self._fine)

    def consumed(self) -> Amounts:
        """In thousandths of a unit."""
        return {resource: amount // _FINE for resource, amount in sorted(self._fine.items())}

    def sample(self, usage: Usage, elapsed: int, decay: UsageDecay) -> None:
        """Move towards the current usage."""
        rate = _rate(elapsed, decay)
        self._fine = {r: left for r, amount in self._fine.items() if (left := int(amount * (1 - rate)))}
        self._add(usage, rate)

    def penalise(self, usage: Usage, decay: UsageDecay) -> None:
        """Charge one sample at admission, or one LocalQueue could take everything between two samples."""
        self._add(usage, _rate(decay.sampling_interval, decay))

    def _add(self, usage: Usage, rate: float) -> None:
        thousandths: Counter[str] = Counter()
        for (_, resource), amount in usage.items():
            thousandths[resource] += amount if resource == "cpu" else amount * 1000
        for resource, amount in thousandths.items():
            if added := int(amount * _FINE * rate):
                self._fine[resource] = self._fine.get(resource, 0) + added

    def weighed(self, weight: Fraction, decay: UsageDecay) -> float:
        """Lowest goes first, and weight 0 last."""
        total = sum(amount * float(decay.resource_weights.get(r, 1)) for r, amount in sorted(self._fine.items()))
        return total / float(weight) if weight else math.inf


def _rate(elapsed: int, decay: UsageDecay) -> float:
    return 1 - math.pow(0.5, elapsed / decay.half_life) if decay.half_life else 0.0
