"""Who takes part in one attempt, and at which addresses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from trainshed.api import keys
from trainshed.api.kinds import SERVICE, Kind
from trainshed.api.objects import Json, name_of, namespace_of
from trainshed.jobs.gang import Gang, Role

LOOPBACK = "127.0.0.1"


class KeyPair(NamedTuple):
    private: bytes
    public: bytes


@dataclass(frozen=True)
class Launch:
    attempt: int
    counts: Mapping[str, int]
    """The places granted, by role. A role that is left out has all that it asked for."""
    ports: Callable[[str, int], int] | None = None
    """Where all pods share one network: the real port for a host name and a usual port. None on Kubernetes."""
    ssh_keys: Callable[[], KeyPair] | None = None
    """Called only for the companions of an MPI job on Kubernetes."""


class Member(NamedTuple):
    role: Role
    number: int
    """Its place in the order of its role's pods."""
    slot: int
    rank: int
    hostname: str


def job_namespace(job: Json) -> str:
    return namespace_of(job) or "default"


class Roster:
    def __init__(self, gang: Gang, launch: Launch) -> None:
        self.gang, self.launch = gang, launch
        self.name, self.namespace = name_of(gang.job), job_namespace(gang.job)
        self.is_local = launch.ports is not None
        self.members: list[Member] = []
        self._by_role: dict[str, list[Member]] = {}
        for role in gang.roles:
            places, first = launch.counts.get(role.name, role.count), len(self.members)
            self._by_role[role.name] = [
                Member(role, i, i % places, first + i, gang.dialect.hostname(role, i))
                for i in range(role.completions or places)
            ]
            self.members += self._by_role[role.name]
        self.by_hostname = {member.hostname: member for member in self.members}
        # Every pod asks for these lists, so each is made once.
        self.endpoints = cache(lambda role: [self.endpoint(member) for member in self.of(role)])
        self.host_list = cache(lambda role: ",".join(map(self.host, self.of(role))))

        self.labels = {keys.JOB_NAME: self.name}
        if uid := gang.job["metadata"].get("uid"):
            self.labels[keys.JOB_UID] = uid

    def of(self, role: str) -> list[Member]:
        return self._by_role.get(role, [])

    def dns_name(self, member: Member) -> str:
        return self.gang.dialect.dns_name(member.hostname) or member.hostname

    def host(self, member: Member) -> str:
        return LOOPBACK if self.is_local else self.dns_name(member)

    def port(self, member: Member, usual: int | None = None) -> int:
        """The real port in that pod for a usual one, by default the framework's."""
        usual = usual or self.gang.policy.ports[member.role.name]
        return self.launch.ports(member.hostname, usual) if self.launch.ports else usual

    def endpoint(self, member: Member) -> str:
        return f"{self.host(member)}:{self.port(member)}"

    def companion(self, kind: Kind, name: str, **fields: object) -> Json:
        metadata = {"name": name, "namespace": self.namespace, "labels": self.labels}
        return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata, **fields}

    def headless_service(self, name: str, selector: Mapping[str, str], *, before_ready: bool = True) -> Json:
        spec = {"clusterIP": "None", "selector": {**self.labels, **selector}, "publishNotReadyAddresses": before_ready}
        return self.companion(SERVICE, name, spec=spec)
