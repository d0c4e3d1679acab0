"""Weighted max-min fairness: how many of a pool's GPUs each group of jobs is due."""

from collections.abc import Sequence
from typing import NamedTuple


class Bid(NamedTuple):
    weight: int
    held: int
    demand: int
    """Held and waited for, within the group's cap."""
    smallest: int
    """Of the jobs that wait; 0 if none does."""


def offers(capacity: int, bids: Sequence[Bid]) -> list[int]:
    """For bids that are listed oldest first.

    Part of a gang is of no use. So the newest group that is offered less than any of its waiting jobs needs bids
    again for just what it holds, and so on until every offer can be used.
    """
    demands = {index: bid.demand for index, bid in enumerate(bids)}
    while True:
        offered = _share_out(capacity, demands, bids)
        starved = [i for i, demand in demands.items() if demand > bids[i].held and offered[i] < bids[i].smallest]
        if not starved:
            return [offered.get(index, 0) for index in range(len(bids))]
        # Those that were offered nothing go together: one by one, a long line would take a round for each.
        for index in {starved[-1], *(i for i in starved if not offered[i])}:
            demands[index] = bids[index].held
        demands = {index: demand for index, demand in demands.items() if demand}


def _share_out(free: int, demands: dict[int, int], bids: Sequence[Bid]) -> dict[int, int]:
    offered = dict.fromkeys(demands, 0)
    unsatisfied = sorted(filter(demands.__getitem__, demands), key=demands.__getitem__)
    while free and unsatisfied:
        shared, weights = free, sum(bids[index].weight for index in unsatisfied)
        for index in unsatisfied:
            more = min(max(1, shared * bids[index].weight // weights), demands[index] - offered[index], free)
            offered[index] += more
            free -= more
            if not free:
                break
        unsatisfied = [index for index in unsatisfied if offered[index] < demands[index]]
    return offered
