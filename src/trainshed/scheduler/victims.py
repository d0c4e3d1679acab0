"""The search for victims: a set that is legal, makes room in quota and on nodes, and has none to spare.

It first takes the victims that Kueue would take for quota. If the gang has no nodes even then, it starts again from
the nodes: it imagines candidates gone until the gang has a place, takes only those in that place, and then goes on
for quota.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from msgspec import Struct, structs

from trainshed.scheduler import backfill, classic, fair
from trainshed.scheduler.effects import Choice, Rule
from trainshed.scheduler.nodes import Overlay
from trainshed.scheduler.placement import Ask, Seats, Unplaced, Vacancy, place
from trainshed.scheduler.preemptor import Pass, Preemptor
from trainshed.scheduler.specs import Settings
from trainshed.scheduler.thrift import Rearranged, Thrift
from trainshed.scheduler.workloads import Workload

# A placement looks at every node that a what-if has changed; this many of them take as long as one trial eviction.
_NODES_PER_STEP = 4


class Victims(Struct):
    rules: dict[Workload, Rule]
    found_by: Pass | None = None

    def choices(self) -> dict[Workload, Choice]:
        """Why each was chosen. Ask before any is evicted."""
        if not self.found_by:
            return {}
        if isinstance(self.found_by, Rearranged):
            return dict.fromkeys(self.rules, Choice.LEAST_LOSS)
        legal = filter(self.found_by.rule, self.found_by.candidates())
        first = list(islice(legal, len(self.rules) + 1))
        spared = next((candidate for candidate in first if candidate not in self.rules), None)
        if spared is None:
            return dict.fromkeys(self.rules, Choice.ONLY_CANDIDATE)
        earlier = set(first[: first.index(spared)])
        return {v: self._choice(v, spared) if v in earlier else Choice.FREES_ENOUGH for v in self.rules}

    def _choice(self, victim: Workload, spared: Workload) -> Choice:
        if victim.queue is not spared.queue and isinstance(self.found_by, fair.FairPass):
            return Choice.HIGHEST_SHARE
        if self.found_by and victim.queue is not spared.queue is self.found_by.preemptor.queue:
            return Choice.BORROWING
        if victim.spec.priority != spared.spec.priority:
            return Choice.LOWEST_PRIORITY if victim.spec.priority < spared.spec.priority else Choice.BORROWING
        return Choice.TIE if victim.admission.at == spared.admission.at else Choice.NEWEST


class Trial:
    """Workloads taken out of the planned book, until the `with` ends."""

    def __init__(self) -> None:
        self.gone: dict[Workload, Rule] = {}

    def __enter__(self) -> Trial:
        return self

    def __exit__(self, *_: object) -> None:
        self.reset()

    def remove(self, victim: Workload, rule: Rule) -> None:
        self.gone[victim] = rule
        victim.queue.charge(victim.usage, -1)

    def restore(self, victim: Workload) -> None:
        del self.gone[victim]
        victim.queue.charge(victim.usage, 1)

    def reset(self) -> None:
        for victim in list(self.gone):
            self.restore(victim)


class Search:
    """One workload's search, with one allowance of steps."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.steps = settings.search_steps

    def for_quota(self, preemptor: Preemptor) -> Victims | None:
        return self._search(self._passes(preemptor), (), {})

    def for_nodes(
        self, preemptor: Preemptor, for_quota: Victims, asks: Sequence[Ask], planned: Overlay, may_preempt: bool
    ) -> tuple[Victims, Seats] | None:
        if (seats := self._seats(for_quota, asks, planned)) is not None:
            return for_quota, seats
        if not may_preempt:
            return None
        victims = self._search(self._passes(structs.replace(preemptor, for_nodes=True)), asks, planned)
        if victims and (seats := self._seats(victims, asks, planned)) is not None:
            return victims, seats
        return None

    def for_least_loss(
        self, victims: Victims, seats: Seats, asks: Sequence[Ask], planned: Overlay
    ) -> tuple[Victims, Seats]:
        """Other victims if they lose less work, and otherwise these."""
        assert victims.found_by
        thrift = Thrift(victims.found_by, victims.rules, self.settings.gpu)
        for each, from_nodes in thrift.orders():
            other = self._search([each], asks if from_nodes else (), planned)
            found = self._seats(other, asks, planned) if other else None
            if other and found is None and not from_nodes:
                other = self._search([each], asks, planned)
                found = self._seats(other, asks, planned) if other else None
            if other and found is not None and thrift.prefers(other.rules, to=victims.rules):
                victims, seats = other, found
        return victims, seats

    def _seats(self, victims: Victims, asks: Sequence[Ask], planned: Overlay) -> Seats | None:
        if not victims.rules:
            found = place(asks, planned, self.settings.fit)
            return None if isinstance(found, Unplaced) else found
        vacancy = Vacancy(asks, planned, self.settings.fit)
        for victim in victims.rules:
            vacancy.vacate(victim)
        return vacancy.seats()

    def _passes(self, preemptor: Preemptor) -> Iterator[Pass]:
        preemptor.queue.tree.index_borrowers()
        if self.settings.fair_sharing:
            yield from fair.passes(preemptor, self.settings.fair_strategies)
        else:
            yield from classic.passes(preemptor)
        if preemptor.backfill:
            yield from backfill.passes(preemptor)

    def _search(self, passes: Iterable[Pass], asks: Sequence[Ask], planned: Overlay) -> Victims | None:
        for each in passes:
            if asks and isinstance(each, backfill.BackfillPass) and not each.could_clear(asks, planned):
                continue
            struck: set[Workload] = set()
            while self.steps > 0:
                with Trial() as trial:
                    vacancy = self._clear_nodes(each, trial, asks, planned, struck) if asks else None
                    if (asks and not vacancy) or not self._free_quota(each, trial, vacancy, struck):
                        break
                    self._minimise(each, trial, vacancy)
                    objection = each.objection(list(trial.gone))
                    if objection is None:
                        return Victims(dict(trial.gone), each)
                    struck.add(objection)
        return None

    def _free_quota(self, each: Pass, trial: Trial, vacancy: Vacancy | None, struck: set[Workload]) -> bool:
        victims = each.victims(struck.union(trial.gone))
        while not each.fits():
            self.steps -= 1
            found = next(victims, None)
            if found is None or self.steps < 0:
                return False
            trial.remove(*found)
            if vacancy:
                vacancy.vacate(found[0])
        return True

    def _minimise(self, each: Pass, trial: Trial, vacancy: Vacancy | None) -> None:
        """Spare whom we can, the most valuable first."""
        for victim in reversed(list(trial.gone)):
            victim.queue.charge(victim.usage, 1)
            needed = not each.fits()
            victim.queue.charge(victim.usage, -1)
            if not needed and (vacancy is None or _can_stay(victim, vacancy)):
                trial.restore(victim)

    def _clear_nodes(
        self, each: Pass, trial: Trial, asks: Sequence[Ask], planned: Overlay, struck: set[Workload]
    ) -> Vacancy | None:
        """Remove victims that give the gang a place, and return the nodes without them."""
        sketch: Vacancy | None = None
        imagined: dict[Workload, None] = {}
        for candidate in each.candidates():
            sketch = sketch or Vacancy(asks, planned, self.settings.fit)
            self.steps -= len(candidate.nodes) or 1
            if self.steps < 0:
                return None
            if candidate in struck or not sketch.matters(candidate) or not each.rule(candidate):
                continue
            imagined[candidate] = None
            sketch.vacate(candidate)
            while sketch.promising and self.steps > 0:
                self.steps -= 1 + len(sketch.overlay) // _NODES_PER_STEP
                seats = sketch.seats()
                if seats is None:
                    break
                vacancy, victims = self._in_the_way(seats, imagined, asks, planned)
                illegal = _remove_legally(each, trial, victims)
                if illegal is None:
                    return vacancy
                del imagined[illegal]
                sketch.vacate(illegal, -1)
        return None

    def _in_the_way(
        self, seats: Seats, imagined: dict[Workload, None], asks: Sequence[Ask], planned: Overlay
    ) -> tuple[Vacancy, list[Workload]]:
        tenants = {tenant for nodes in seats.values() for node in set(nodes) for tenant in node.tenants}
        victims = [candidate for candidate in imagined if candidate in tenants]
        vacancy = Vacancy(asks, planned, self.settings.fit)
        for victim in victims:
            vacancy.vacate(victim)
        self.steps -= len(victims)
        return vacancy, [victim for victim in reversed(victims) if not _can_stay(victim, vacancy)][::-1]


def _can_stay(victim: Workload, vacancy: Vacancy) -> bool:
    """Put it back on its nodes, if the gang has a place even so."""
    vacancy.vacate(victim, -1)
    if vacancy.suffices():
        return True
    vacancy.vacate(victim)
    return False


def _remove_legally(each: Pass, trial: Trial, victims: list[Workload]) -> Workload | None:
    """Remove them all; or none, and name the first that the removal of the others protects."""
    for victim in victims:
        rule = each.rule(victim)
        if rule is None:
            trial.reset()
            return victim
        trial.remove(victim, rule)
    return None
