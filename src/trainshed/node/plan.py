"""What the node tells a supervisor to run, and what the supervisor reports back.

This module, and everything else that a supervisor imports, uses the standard library alone: there is one
supervisor for each pod, and it outlives the server.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from trainshed.files import replace_file

POD_MARK = "TRAINSHED_POD_UID"
"""In the environment of a pod's processes, so that they can be found even if their supervisor is killed."""


@dataclass(frozen=True)
class Container:
    name: str
    stage: Literal["init", "sidecar", "main"]
    argv: list[str]
    environment: dict[str, str]
    folder: str


@dataclass(frozen=True)
class Plan:
    folder: Path
    containers: list[Container]
    """In the order of starting."""
    umask: int
    grace: float
    deadline: float | None


@dataclass
class Run:
    """One container's process. Times are seconds since the epoch."""

    started: float
    identity: str = ""
    """Tells this process from any other that is ever given its id."""
    finished: float | None = None
    exit_code: int | None = None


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
