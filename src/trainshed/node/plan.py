"""What the node tells a supervisor to run, and what the supervisor reports back.

This module, and everything else that a supervisor imports, uses the standard library alone: there is one
supervisor for each pod, and it outlives the server.
"""

import json
import os
import stat
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from trainshed.accounts import Account
from trainshed.files import replace_file
from trainshed.node.cgroups import Cgroup

POD_MARK = "TRAINSHED_POD_UID"
"""In the environment of a pod's processes, so that they can be found even if their supervisor is killed."""

KILL_PATIENCE = 10.0
"""Seconds after SIGKILL at which a process that is still there is given up on."""

_HOST_TYPES = {
    "Directory": stat.S_ISDIR,
    "File": stat.S_ISREG,
    "Socket": stat.S_ISSOCK,
    "CharDevice": stat.S_ISCHR,
    "BlockDevice": stat.S_ISBLK,
}
_BOOT = "import sys; sys.path.append({root!r}); from trainshed.node.{module} import main; main()"


def bare_program(module: str) -> list[str]:
    """The command that runs a module of this package quickly, whatever the environment says about Python."""
    return [sys.executable, "-I", "-S", "-c", _BOOT.format(root=str(Path(__file__).parents[2]), module=module)]


def bare_environment() -> dict[str, str]:
    """What that command needs of the server's."""
    return {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}


class CannotStart(Exception):
    """The pod needs something that is not there."""


class File(NamedTuple):
    content: bytes
    mode: int

    def make(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.content)
        path.chmod(self.mode)


class Link(NamedTuple):
    target: Path

    def make(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(self.target)


class Programs(NamedTuple):
    """A folder of scripts, by name. There can be hundreds, and those that are alike share one file."""

    scripts: dict[str, bytes]

    def make(self, path: Path) -> None:
        made: dict[bytes, str] = {}
        for name, content in self.scripts.items():
            if content in made:
                os.link(made[content], f"{path}/{name}")
            else:
                File(content, 0o755).make(path / name)
                made[content] = f"{path}/{name}"


class Folder:
    """Unless something is there already."""

    def make(self, path: Path) -> None:
        try:
            path.stat()
        except FileNotFoundError:
            path.mkdir(parents=True, exist_ok=True)


class HostPath(NamedTuple):
    type: str

    def make(self, path: Path) -> None:
        kind = self.type.removesuffix("OrCreate")
        try:
            if not _HOST_TYPES.get(kind, bool)(path.stat().st_mode):
                raise CannotStart(f"hostPath {path} is not of type {kind}")
        except PermissionError as error:
            raise CannotStart(f"hostPath {path} is out of the job's reach: {error.strerror}") from error
        except FileNotFoundError:
            if kind == self.type:
                fix = "create it, or give it the type DirectoryOrCreate"
                raise CannotStart(f"hostPath {path} does not exist; {fix}") from None
            (Folder() if kind == "Directory" else File(b"", 0o644)).make(path)


Entry = File | Link | Programs | Folder | HostPath


class Mount(NamedTuple):
    source: Path | None
    """None for an empty folder in memory."""
    target: Path
    read_only: bool = False
    of_host: bool = False
    """Whether the source is the machine's own, and so no place to make mount points in."""


class Probe(NamedTuple):
    argv: list[str]
    in_container: bool
    """Whether it needs the container's mounts."""
    delay: float
    period: float
    timeout: float
    successes: int
    failures: int


@dataclass(frozen=True)
class Container:
    name: str
    stage: Literal["init", "sidecar", "main"]
    argv: list[str]
    environment: dict[str, str]
    folder: str
    cgroup: Cgroup
    makes_folder: bool = False
    """Whether the working folder is inside a volume, and is to be made there if it is missing."""
    mounts: list[Mount] = field(default_factory=list)
    """Outer ones first."""
    startup: Probe | None = None
    readiness: Probe | None = None
    serves_rsh: bool = False
    has_terminal: bool = False


@dataclass(frozen=True)
class Plan:
    folder: Path
    containers: list[Container]
    """In the order of starting."""
    umask: int
    grace: float
    deadline: float | None
    scratch: Path
    """Removed when the pod ends."""
    entries: dict[Path, Entry]
    """To be made before any container starts, with the job's rights."""
    claims: set[Path]
    """The folders of the claims that it mounts."""
    account: Account | None
    """Whose processes they are, if not the server's own user's."""


@dataclass
class Run:
    """One container's process. Times are seconds since the epoch."""

    started: float
    identity: str = ""
    """Tells this process from any other that is ever given its id."""
    finished: float | None = None
    exit_code: int | None = None
    ready: bool = True
    out_of_memory: bool = False


@dataclass
class Report:
    runs: dict[str, Run] = field(default_factory=dict)
    reason: str = ""
    """Set if the pod did not end by itself."""
    message: str = ""
    done: bool = False
    """No process is left, but for the survivors."""
    survivors: list[str] = field(default_factory=list)
    """The identities of the processes that SIGKILL did not end."""
    cgroups: list[str] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        replace_file(folder / "report.json", json.dumps(self, default=vars).encode(), sync=False)

    @classmethod
    def load(cls, folder: Path) -> Report | None:
        """None if no supervisor ever got as far as starting something."""
        try:
            fields = json.loads((folder / "report.json").read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:  # Cut short by a power failure.
            return cls()
        return cls(**fields | {"runs": {name: Run(**run) for name, run in fields["runs"].items()}})
