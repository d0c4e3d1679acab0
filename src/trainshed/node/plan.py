"""What the node tells a supervisor to run, and what the supervisor reports back.

This module, and everything else that a supervisor imports, uses the standard library alone: there is one
supervisor for each pod, and it outlives the server.
"""

import json
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from trainshed.files import replace_file

POD_MARK = "TRAINSHED_POD_UID"
"""In the environment of a pod's processes, so that they can be found even if their supervisor is killed."""

_BOOT = "import sys; sys.path.append({root!r}); from trainshed.node.{module} import main; main()"


def bare_program(module: str) -> list[str]:
    """The command that runs a module of this package quickly, whatever the environment says about Python."""
    return [sys.executable, "-I", "-S", "-c", _BOOT.format(root=str(Path(__file__).parents[2]), module=module)]


class File(NamedTuple):
    content: bytes
    mode: int

    def make(self, path: Path) -> None:
        path.write_bytes(self.content)
        path.chmod(self.mode)


class Link(NamedTuple):
    target: Path

    def make(self, path: Path) -> None:
        path.symlink_to(self.target)


class Folder:
    def make(self, path: Path) -> None:
        path.mkdir(exist_ok=True)


Entry = File | Link | Folder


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
    makes_folder: bool = False
    """Whether the working folder is inside a volume, and is to be made there if it is missing."""
    mounts: list[Mount] = field(default_factory=list)
    """Outer ones first."""
    startup: Probe | None = None
    readiness: Probe | None = None
    serves_rsh: bool = False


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
    """To be made before any container starts."""


@dataclass
class Run:
    """One container's process. Times are seconds since the epoch."""

    started: float
    identity: str = ""
    """Tells this process from any other that is ever given its id."""
    finished: float | None = None
    exit_code: int | None = None
    ready: bool = True


@dataclass
class Report:
    runs: dict[str, Run] = field(default_factory=dict)
    reason: str = ""
    """Set if the pod did not end by itself."""
    message: str = ""
    done: bool = False
    """No process is left."""

    def save(self, folder: Path) -> None:
        replace_file(folder / "report.json", json.dumps(asdict(self)).encode(), sync=False)

    @classmethod
    def load(cls, folder: Path) -> "Report | None":
        """None if no supervisor ever got as far as starting something."""
        try:
            fields = json.loads((folder / "report.json").read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:  # Cut short by a power failure.
            return cls()
        return cls(**fields | {"runs": {name: Run(**run) for name, run in fields["runs"].items()}})
