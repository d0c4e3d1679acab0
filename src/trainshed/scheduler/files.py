"""Set-aside shapes, filed by what they need, and the sweep through the files whose need is met."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from itertools import count
from operator import itemgetter

from trainshed.scheduler.lines import Shape
from trainshed.scheduler.needs import Need, Prey, Room, Turn
from trainshed.scheduler.nodes import Node, Nodes
from trainshed.scheduler.queues import ClusterQueue, Tree

_TURN = itemgetter(0)


class File:
    __slots__ = ("entries", "need", "next", "seen")

    def __init__(self, need: Need, seen: int) -> None:
        self.need = need
        self.entries: list[tuple[Turn, Shape]] = []
        """In turn order."""
        self.next: Turn | None = None
        """Where the sweep has got to. None if the file is closed."""
        self.seen = seen
        """Nodes that have not changed since this moment are of no use to it."""


class Files:
    def __init__(self, nodes: Nodes) -> None:
        self.of: dict[Shape, tuple[list[File], Turn]] = {}
        self.failed: set[Shape] = set()
        """Those that have been tried since room last came free."""
        self._nodes = nodes
        self._by_tree: dict[Tree, dict[Need, File]] = {}
        self._short_of_nodes: dict[File, None] = {}
        """Those that may have their quota already."""
        self._changed: dict[Node | ClusterQueue, int] = {}
        """When each node last changed for the better, or a queue's workloads became easier victims; oldest first."""
        self._tidy_at = 0
        self._moments = count()
        self._open: list[tuple[Turn, int, File]] = []

    @property
    def sweeping(self) -> bool:
        return bool(self._open)

    def put(self, shape: Shape, needs: list[Need], turn: Turn) -> None:
        before, last_turn = self.of.get(shape, (list[File](), turn))
        seen = min((file.seen for file in before if not isinstance(file.need, Room)), default=next(self._moments))
        staying = {file.need: file for file in before if last_turn == turn and file.need in needs}
        for file in before:
            if file.need not in staying:
                self._take_out(file, shape, last_turn)
        self.of[shape] = [staying.get(need) or self._insert(need, shape, turn, seen) for need in needs], turn

    def remove(self, shape: Shape) -> None:
        if shape in self.of:
            files, turn = self.of.pop(shape)
            for file in files:
                self._take_out(file, shape, turn)

    def _insert(self, need: Need, shape: Shape, turn: Turn, seen: int) -> File:
        known = self._by_tree.setdefault(need.tree, {})
        if (file := known.get(need)) is None:
            file = known[need] = File(need, seen)
            if need.pods:
                self._short_of_nodes[file] = None
        file.seen = min(file.seen, seen)
        insort(file.entries, (turn, shape), key=_TURN)
        return file

    def _take_out(self, file: File, shape: Shape, turn: Turn) -> None:
        del file.entries[file.entries.index((turn, shape), bisect_left(file.entries, turn, key=_TURN))]
        if not file.entries:
            known = self._by_tree[file.need.tree]
            del known[file.need]
            self._short_of_nodes.pop(file, None)
            if not known:
                del self._by_tree[file.need.tree]

    def note_changed(self, changed: Iterable[Node | ClusterQueue]) -> None:
        for each in changed:
            self._changed.pop(each, None)
            self._changed[each] = next(self._moments)
        if len(self._changed) > self._tidy_at:
            self._changed = {each: moment for each, moment in self._changed.items() if _still_matters(each)}
            self._tidy_at = 2 * len(self._changed)

    def sweep(self, trees: Iterable[Tree], *, nodes: bool) -> None:
        """Open the files of trees that have more quota, and if `nodes` have more room, those that lack only that."""
        self.failed.clear()
        files = {file: None for tree in trees for file in self._by_tree.get(tree, {}).values()}
        for file in files | self._short_of_nodes if nodes else files:
            if self._has_quota(file):
                self._open_at(file, file.entries[0][0])

    def include(self, shape: Shape) -> None:
        """Have the sweep reach a shape that was filed after it began."""
        files, turn = self.of[shape]
        for file in files:
            self._open_at(file, turn)

    def first(self) -> Shape | None:
        """The next to try. It stays first until it leaves its files, or fails."""
        while self._open:
            turn, _, file = self._open[0]
            entry = self._next_entry(file, turn) if file.next == turn else None
            if entry and entry[0] == turn and self._has_quota(file) and self._has_nodes(file):
                return entry[1]
            heapq.heappop(self._open)
            if file.next == turn:
                file.next = None
                if entry is None:
                    file.seen = next(self._moments)
                elif entry[0] > turn:
                    self._open_at(file, entry[0])
        return None

    def _open_at(self, file: File, turn: Turn) -> None:
        if file.next is None or turn < file.next:
            file.next = turn
            heapq.heappush(self._open, (turn, next(self._moments), file))

    def _next_entry(self, file: File, turn: Turn) -> tuple[Turn, Shape] | None:
        rest = range(bisect_left(file.entries, turn, key=_TURN), len(file.entries))
        return next((entry for entry in map(file.entries.__getitem__, rest) if entry[1] not in self.failed), None)

    def _has_quota(self, file: File) -> bool:
        need = file.need
        need.tree.index_borrowers()
        if not need.has_quota():
            self._short_of_nodes.pop(file, None)
            return False
        if need.pods:
            self._short_of_nodes[file] = None
        return True

    def _has_nodes(self, file: File) -> bool:
        need = file.need
        if not need.pods:
            return True
        if isinstance(need, Room):
            return need.has_nodes(self._nodes)
        if any(map(need.met_by, self._changed_since(file.seen, need))):
            return True
        file.seen = next(self._moments)
        return False

    def _changed_since(self, since: int, need: Prey) -> Iterator[Node]:
        for each, moment in reversed(self._changed.items()):
            if moment <= since:
                return
            if isinstance(each, Node):
                yield each
            elif need.exposes(each):
                yield from {node: None for holder in each.holders for node in holder.nodes}


def _still_matters(changed: Node | ClusterQueue) -> bool:
    return changed.exists if isinstance(changed, Node) else bool(changed.holders)
