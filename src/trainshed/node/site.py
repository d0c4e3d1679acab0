"""How the controllers address pods that run on this machine."""

import random
import socket
from collections.abc import Callable
from contextlib import suppress

import msgspec

from trainshed.api import keys
from trainshed.api.kinds import POD, WORKLOAD
from trainshed.api.objects import Json, uid_of, with_annotations
from trainshed.api.placement import Place
from trainshed.api.record import record_of
from trainshed.cluster.interface import Change, Cluster

PORTS = range(20_000, 29_000)
"""Below the kernel's range for outgoing connections, and below 29400 and 29500, which launchers use unasked."""


class LocalSite:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # A job may take minutes to open its port, and until then the port looks free.
        self._promised: dict[str, set[int]] = {}
        cluster.subscribe(WORKLOAD, self._on_workload)

    def ports(self, known: dict[str, int]) -> Callable[[str, int], int]:
        def port(host: str, usual: int) -> int:
            if (address := f"{host}:{usual}") not in known:
                known[address] = _free_port(set(known.values()).union(*self._promised.values()))
            return known[address]

        return port

    def bind(self, pod: Json, place: Place) -> Json:
        pod = with_annotations(pod, {keys.DEVICES: ",".join(place.devices)})
        return pod | {"spec": pod["spec"] | {"nodeName": place.node}, "status": {"phase": "Pending"}}

    def start_deadline(self, pod: Json) -> None:
        """The node fails a pod that it cannot start."""

    def is_lost(self, node: str) -> bool:
        return False

    async def stop(self, pod: Json, grace: int) -> None:
        await self._cluster.modify(POD, pod, lambda pod: with_annotations(pod, {keys.STOP: str(grace)}))

    def _on_workload(self, change: Change) -> None:
        self._promised.pop(uid_of(change.obj), None)
        with suppress(msgspec.DecodeError):
            if not change.deleted and (attempt := record_of(change.obj).current) and attempt.ports:
                self._promised[uid_of(change.obj)] = set(attempt.ports.values())


def _free_port(promised: set[int]) -> int:
    # Starting at random keeps two servers on one machine, which cannot see each other's promises, apart.
    start = random.randrange(len(PORTS))
    for step in range(len(PORTS)):
        port = PORTS[(start + step) % len(PORTS)]
        if port not in promised and _is_free(port):
            return port
    raise OSError(f"no port from {PORTS[0]} to {PORTS[-1]} is free")


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True
