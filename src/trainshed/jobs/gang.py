"""The one description that every kind of job becomes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from trainshed.api.objects import Json
from trainshed.api.pods import DEFAULT_GRACE
lazy from trainshed.api.record import Record
lazy from trainshed.jobs.exits import Exit, Ruling
lazy from trainshed.jobs.roster import Member, Roster

DEFAULT_RETRIES = 6


class Dependency(NamedTuple):
    role: str
    complete: bool
    """Whether that role's pods must have succeeded, or need only be ready."""


@dataclass(frozen=True, kw_only=True)
class Role:
    """Pods that are made from one template."""

    name: str
    count: int
    """How many places the role takes: the most pods that it runs at once."""
    min_count: int
    template: Json
    count_field: str
    template_field: str
    """With `count_field`, where a refusal points."""
    completions: int | None = None
    """How many pods run in all, where they take turns in the places."""
    replicas: int = 1
    """How many equal groups the pods form, as the Jobs of a replicated job."""
    after: tuple[Dependency, ...] = ()

    @property
    def total(self) -> int:
        return self.completions or self.count

    @property
    def group_size(self) -> int:
        return self.count // self.replicas


class Goal(NamedTuple):
    """One way for a job to succeed: enough of these pods have."""

    roles: tuple[str, ...]
    indexes: Collection[int] | None = None
    """Which pods of each role count; None for all."""
    enough: int | None = None
    """None if every one is needed."""


class Marks(NamedTuple):
    """How a kind's own controller tells a pod, and its clients, which pod it is."""

    labels: Mapping[str, str]
    annotations: Mapping[str, str] = {}
    env: Mapping[str, str] = {}


class Dialect(Protocol):
    """The conventions of the controller that defines a kind."""

    @property
    def subdomain(self) -> str | None: ...

    def hostname(self, role: Role, index: int) -> str: ...

    def dns_name(self, hostname: str) -> str | None:
        """The name by which other pods reach that one on Kubernetes, if they can."""

    def marks(self, member: Member, attempt: int) -> Marks: ...

    def companions(self, roster: Roster) -> list[Json]: ...

    def rule(self, role: Role, exit: Exit) -> Ruling | None:
        """What a pod's failure means for the job; None if the job goes on without it."""

    def status(self, gang: Gang, record: Record, pods: list[Json], now: float) -> Json: ...


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What a framework's processes need to find each other. This base is the plain policy, which gives nothing."""

    ports: Mapping[str, int] = field(default_factory=dict)
    """By role, the port on which the framework usually listens."""
    host_options: tuple[str, ...] = ()
    """Command-line options whose value has to stay a list of pods' names, and not become addresses."""
    decisive: tuple[str, ...] = ()
    """The roles whose success is the job's, where the others never end by themselves."""

    def equip(self, spec: Json, member: Member, roster: Roster) -> Json:
        """One pod's spec, with the framework's variables and files."""
        return spec

    def companions(self, roster: Roster) -> list[Json]:
        return []


@dataclass(frozen=True, kw_only=True)
class Gang:
    job: Json
    roles: tuple[Role, ...]
    """In the order of ranks: those that train come first. None is empty."""
    goals: tuple[Goal, ...]
    dialect: Dialect
    policy: Policy = field(default_factory=Policy)

    queue: str = "default"
    priority_class: str | None = None
    """A WorkloadPriorityClass."""
    pod_priority_class: str | None = None
    suspend: bool = False
    retries: int = 0
    """How many times the whole gang restarts after a counted failure."""

    # In seconds.
    grace: int = DEFAULT_GRACE
    time_limit: int | None = None
    """On the time spent admitted."""
    deadline: int | None = None
    start_timeout: int | None = None
    ttl: int | None = None
    ttl_deletes_job: bool = False
    """Otherwise only the pods go."""

    notes: tuple[str, ...] = ()
    """What was accepted and is not honoured, to be shown at submission."""
