"""Spreading one pod set over the domains of a topology."""

from collections.abc import Iterable, Mapping
from itertools import groupby

from trainshed.scheduler.nodes import Node
from trainshed.scheduler.specs import HOSTNAME, Domain, TopologyAssignment

Path = tuple[str, ...]


class Room:
    """A domain, with how many pods it can take. The root stands for all nodes, and each leaf for one."""

    __slots__ = ("children", "node", "path", "pods")

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pods = 0
        self.children: dict[str, Room] = {}
        self.node: Node | None = None

    @classmethod
    def survey(cls, nodes: Iterable[tuple[Path, Node, int]], slices: Mapping[int, int]) -> Room:
        """`slices` gives a size by depth: a domain there counts whole slices only."""
        root = cls(())
        for path, node, pods in nodes:
            domain = root
            for depth, value in enumerate(path, 1):
                if value not in domain.children:
                    domain.children[value] = cls(path[:depth])
                domain = domain.children[value]
            domain.node, domain.pods = node, pods
        root._total(slices)
        return root

    def _total(self, slices: Mapping[int, int]) -> int:
        if self.children:
            self.pods = sum(child._total(slices) for child in self.children.values())
        self.pods -= self.pods % slices.get(len(self.path), 1)
        return self.pods

    def at(self, depth: int) -> list[Room]:
        """The domains at that depth, tightest first."""
        domains = [self]
        for _ in range(depth - len(self.path)):
            domains = [child for domain in domains for child in domain.children.values()]
        return sorted(domains, key=_tightness)

    def spread(self, count: int) -> list[Node]:
        """A node for each pod, in as few domains as may be: the roomiest first, and last the tightest that will do."""
        if self.node:
            return [self.node] * count
        children = sorted(self.children.values(), key=lambda child: (-child.pods, child.path))
        shares = []
        for position, child in enumerate(children):
            if child.pods >= count:
                shares.append((min((c for c in children[position:] if c.pods >= count), key=_tightness), count))
                break
            shares.append((child, child.pods))
            count -= child.pods
        return _in_order(shares)

    def pack(self, count: int, depth: int) -> list[Node]:
        """A node for each pod: in the tightest domain at `depth` that holds them all, or else in the fullest ones."""
        domains = self.at(depth)
        shares = []
        for domain in [d for d in domains if d.pods >= count] or domains:
            if taken := min(count, domain.pods):
                shares.append((domain, taken))
                count -= taken
        return _in_order(shares)


def _tightness(domain: Room) -> tuple[int, Path]:
    return domain.pods, domain.path


def _in_order(shares: list[tuple[Room, int]]) -> list[Node]:
    """Sorting by path puts neighbouring ranks in the same domain at every level."""
    return [node for domain, count in sorted(shares, key=lambda s: s[0].path) for node in domain.spread(count)]


def assignment(levels: tuple[str, ...], nodes: Iterable[Node]) -> TopologyAssignment:
    if levels[-1] == HOSTNAME:
        levels = (HOSTNAME,)
    runs = groupby(tuple(node.spec.labels[level] for level in levels) for node in nodes)
    return TopologyAssignment(levels, tuple(Domain(values, len(list(pods))) for values, pods in runs))
