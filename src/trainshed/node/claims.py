"""A PersistentVolumeClaim's folder goes with the claim, but not from under a pod that is running."""

from collections.abc import Iterable
from pathlib import Path

from trainshed.api.kinds import VOLUME_CLAIM
from trainshed.api.objects import Json
from trainshed.cluster.interface import Cluster
from trainshed.node.folders import Folders


class Unclaimed:
    """The folders whose claims are gone."""

    def __init__(self, cluster: Cluster, folders: Folders) -> None:
        self._folders = folders
        self._left = set(folders.claims.glob("*")) - set(map(folders.claim, cluster.all(VOLUME_CLAIM)))

    def add(self, claim: Json) -> None:
        self._left.add(self._folders.claim(claim))

    def take(self, running: Iterable[Json]) -> set[Path]:
        """Those that none of these pods mounts."""
        if not self._left:
            return set()
        unused = self._left - {link.readlink() for pod in running for link in self._folders.claimed(pod).glob("*")}
        self._left -= unused
        return unused
