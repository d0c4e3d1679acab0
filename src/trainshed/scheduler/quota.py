"""The arithmetic of a quota tree.

Usage is kept in two books, which differ only while gangs are stopping. The *planned* book is the world once they
have stopped: it leaves them out and counts the room promised to their preemptors. The *present* book is what runs
now. Decisions are made in the planned book, and a workload starts once it fits in the present one too.
"""

# ruff: noqa: SIM110  # These are the innermost loops of all, where a generator costs more than the work.

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction

from trainshed.scheduler.specs import Cell, ResourceGroup

Usage = Mapping[Cell, int]
Share = tuple[bool, float]
"""Whether it borrows with weight 0, which outweighs any other share; then the share. A float, to tie like Kueue's."""
NO_SHARE: Share = (False, 0.0)

PLANNED, PRESENT = 0, 1
_NOTHING: Usage = {}


class Account:
    """A ClusterQueue or a Cohort, as a node of its tree."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.books: tuple[dict[Cell, int], dict[Cell, int]] = ({}, {})
        self.used = self.books[PLANNED]
        self.configure(None, (), Fraction(1))

    def configure(self, parent: Account | None, groups: tuple[ResourceGroup, ...], weight: Fraction) -> None:
        """Parents go first. Nothing is right until the root's `total` has run."""
        self.parent = parent
        self.path: tuple[Account, ...] = (self, *parent.path) if parent else (self,)
        self.children: list[Account] = []
        self.weight = float(weight)
        self.listed = {
            Cell(flavor.flavor, resource): quota
            for group in groups
            for flavor in group.flavors
            for resource, quota in flavor.resources.items()
        }
        self.quota = {cell: quota.nominal for cell, quota in self.listed.items()}
        """Its own, and what its children lend."""
        self.kept: dict[Cell, int] = {}
        """What it never lends."""
        self.limit: dict[Cell, int] = {}
        """The most that it may use, where it has a borrowing limit."""
        self.height = 0
        self._ceilings: dict[Cell, int] = {}
        self._lendable: dict[str, int] = {}
        if parent:
            parent.children.append(self)

    def total(self) -> None:
        """Sum quota and usage up from the leaves."""
        if self.children:
            for book in self.books:
                book.clear()
        for child in self.children:
            child.total()
            self.height = max(self.height, child.height + 1)
            for mine, theirs in zip((self.quota, *self.books), (child.quota, *child.books), strict=True):
                for cell, amount in theirs.items():
                    mine[cell] = mine.get(cell, 0) + max(0, amount - child.kept.get(cell, 0))
        for cell, quota in self.listed.items():
            if quota.lending_limit is not None:
                self.kept[cell] = max(0, self.quota[cell] - quota.lending_limit)
            if quota.borrowing_limit is not None:
                self.limit[cell] = self.quota[cell] + quota.borrowing_limit

    def charge(self, usage: Usage, sign: int, book: int = PLANNED) -> None:
        """Add usage, or with `sign` -1 take it away. Parents see only the part beyond what a child keeps."""
        for cell, amount in usage.items():
            change = sign * amount
            for account in self.path:
                used = account.books[book]
                before = used.get(cell, 0)
                used[cell] = before + change
                if account.kept and (kept := account.kept.get(cell)):
                    change = max(0, before + change - kept) - max(0, before - kept)

    def available(self, cell: Cell, book: int = PLANNED) -> int:
        """Negative after quota was cut below what is in use."""
        used = self.books[book].get(cell, 0)
        if self.parent is None:
            return self.quota.get(cell, 0) - used
        available = self.parent.available(cell, book)
        if cell in self.kept:
            available += max(0, self.kept[cell] - used)
        return min(available, self.limit[cell] - used) if cell in self.limit else available

    def fits(self, usage: Usage, book: int = PLANNED) -> bool:
        for cell, amount in usage.items():
            if amount > self.available(cell, book):
                return False
        return True

    def ceiling(self, cell: Cell) -> int:
        """What would be available if nothing were used anywhere."""
        if cell not in self._ceilings:
            most = self.kept.get(cell, 0) + self.parent.ceiling(cell) if self.parent else self.quota.get(cell, 0)
            self._ceilings[cell] = min(most, self.limit.get(cell, most))
        return self._ceilings[cell]

    def unused(self, cell: Cell, book: int = PLANNED) -> int:
        """Of its quota; negative while it borrows."""
        return self.quota.get(cell, 0) - self.books[book].get(cell, 0)

    def within(self, usage: Usage, book: int = PLANNED) -> bool:
        """Whether it could take this on without borrowing."""
        used, quota = self.books[book], self.quota
        for cell, amount in usage.items():
            if amount + used.get(cell, 0) > quota.get(cell, 0):
                return False
        return True

    def over(self, cells: Iterable[Cell]) -> bool:
        used, quota = self.used, self.quota
        for cell in cells:
            if used.get(cell, 0) > quota.get(cell, 0):
                return True
        return False

    @property
    def borrowing(self) -> bool:
        return self.over(self.used)

    def cover(self, usage: Usage, book: int = PLANNED) -> Account | None:
        """The lowest account, from this one up, that could take the request on without borrowing."""
        for account in self.path:
            if account.within(usage, book):
                return account
            if account.kept:
                usage = {
                    cell: amount - max(0, account.kept.get(cell, 0) - account.books[book].get(cell, 0))
                    for cell, amount in usage.items()
                }
        return None

    def distance(self, cell: Cell, amount: int) -> int:
        """How far up the tree the request would have to borrow from."""
        if amount <= self.unused(cell):
            return 0
        return (self.cover({cell: amount}) or self.path[-1]).height

    def below(self, other: Account) -> tuple[Account, ...]:
        """Its path up to, and without, the lowest ancestor that it shares with `other`."""
        for depth, account in enumerate(self.path):
            if account in other.path:
                return self.path[:depth]
        return self.path

    def share(self, more: Usage = _NOTHING, sign: int = 1) -> Share:
        """Its dominant resource share: thousandths of what its parent can lend, over its weight.

        As it would be with `more` in use, or with `sign` -1 that much less.
        """
        if self.parent is None:
            return NO_SHARE
        borrowed: dict[str, int] = {}
        for cell, quota in self.quota.items():
            if (excess := self.used.get(cell, 0) + sign * more.get(cell, 0) - quota) > 0:
                borrowed[cell.resource] = borrowed.get(cell.resource, 0) + excess
        ratio = 0.0
        for resource, amount in borrowed.items():
            if lendable := self.parent.lendable(resource):
                ratio = max(ratio, amount * 1000.0 / lendable)
        return (False, ratio / self.weight) if self.weight else (ratio > 0, ratio)

    def weighted_share(self) -> int:
        unbounded, share = self.share()
        return 2**63 - 1 if unbounded else math.ceil(share)

    def lendable(self, resource: str) -> int:
        if resource not in self._lendable:
            self._lendable[resource] = sum(self.ceiling(c) for c in self.path[-1].quota if c.resource == resource)
        return self._lendable[resource]
