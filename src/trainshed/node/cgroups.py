"""A cgroup for each container, beneath the server's own: it holds the limits, and lists every process."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

CONTROLLERS = ("memory", "cpu")
LEAF = "trainshed-server"
"""Under version 2 a cgroup with limits on its children holds no process itself, so the server's are in this one."""

_PERIOD = 100_000


class Limits(NamedTuple):
    """Zero where there is none. CPU is in millicores."""

    memory: int = 0
    cpu: int = 0
    cpu_share: int = 0
    """Its weight against other containers, when the CPUs are all busy."""


class Cgroup(NamedTuple):
    settings: dict[Path, dict[str, object]]
    """For its folder in each hierarchy, the files to write."""

    def create(self) -> None:
        for folder, files in self.settings.items():
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)  # Libraries size their pools by what they read here.
            for name, value in files.items():
                # Kernels may be built without swap accounting, and version 1 refuses a quota above the parent's.
                with suppress(*(OSError,) if "sw" in name or "quota" in name else ()):
                    (folder / name).write_text(str(value))

    def enter(self) -> None:
        """For a process with one thread. Version 1 moves a thread at once, and a process in some ten milliseconds."""
        for folder in self.settings:
            door = folder / "tasks"
            (door if door.exists() else folder / "cgroup.procs").write_text("0")

    def ran_out_of_memory(self) -> bool:
        files = (folder / name for folder in self.settings for name in ("memory.events", "memory.oom_control"))
        counts = (line.split() for file in files if file.exists() for line in file.read_text().splitlines())
        return any(name == "oom_kill" and count != "0" for name, count in counts)


class Cgroups(NamedTuple):
    """Where this server can make cgroups."""

    parents: dict[Path, tuple[str, ...]]
    """With the controllers of each. One that has none still lists processes."""
    unified: bool = False

    @classmethod
    def find(cls, proc: Path = Path("/proc/self")) -> Cgroups:
        own = {name: folder for name, folder in _own_folders(proc).items() if os.access(folder, os.W_OK)}
        if older := {own[name] for name in CONTROLLERS if name in own}:
            return cls({folder: tuple(n for n in CONTROLLERS if own.get(n) == folder) for folder in sorted(older)})
        if "" not in own:
            return cls({})
        parent = own[""].parent if own[""].name == LEAF else own[""]
        return cls({parent: _delegate(parent)}, unified=True)

    @property
    def enforced(self) -> list[str]:
        return [name for name in CONTROLLERS if any(name in names for names in self.parents.values())]

    def child(self, name: str, limits: Limits) -> Cgroup:
        files = _files_v2(limits) if self.unified else _files_v1(limits)
        return Cgroup(
            {
                parent / f"trainshed-{name}": {file: v for file, v in files.items() if file.partition(".")[0] in names}
                for parent, names in self.parents.items()
            }
        )


def members(folders: Iterable[str]) -> set[int]:
    found: set[int] = set()
    for folder in _with_descendants(folders):
        with suppress(OSError):
            found.update(map(int, Path(folder, "cgroup.procs").read_text().split()))
    return found


def remove(folders: Iterable[str]) -> None:
    """One that still has a process stays."""
    for folder in _with_descendants(folders):
        with suppress(OSError):
            os.rmdir(folder)


def _with_descendants(folders: Iterable[str]) -> list[str]:
    return [folder for top in folders for folder, _, _ in os.walk(top, topdown=False)]


def _files_v1(limits: Limits) -> dict[str, object]:
    files = {
        "memory.limit_in_bytes": limits.memory,
        "memory.memsw.limit_in_bytes": limits.memory,
        "cpu.cfs_quota_us": _quota(limits),
        "cpu.shares": limits.cpu_share and min(max(2, limits.cpu_share * 1024 // 1000), 1 << 18),
    }
    return {name: value for name, value in files.items() if value}


def _files_v2(limits: Limits) -> dict[str, object]:
    files: dict[str, object] = {"memory.max": limits.memory, "memory.swap.max": 0} if limits.memory else {}
    if limits.cpu:
        files["cpu.max"] = f"{_quota(limits)} {_PERIOD}"
    if limits.cpu_share:
        files["cpu.weight"] = min(max(1, limits.cpu_share // 10), 10_000)
    return files


def _quota(limits: Limits) -> int:
    """Microseconds in each period. The kernel takes no less than a thousand."""
    return limits.cpu and max(1000, limits.cpu * _PERIOD // 1000)


def _own_folders(proc: Path) -> dict[str, Path]:
    """This process's cgroup, by controller. That of version 2 has an empty name."""
    entries = (line.split(":", 2) for line in (proc / "cgroup").read_text().splitlines())
    paths = {name: Path(path) for _, names, path in entries for name in names.split(",")}
    folders = {}
    for line in (proc / "mountinfo").read_text(errors="replace").splitlines():
        fields = line.split()
        root, point, system = fields[3], fields[4], fields[fields.index("-") + 1]
        for name in {"cgroup": fields[-1].split(","), "cgroup2": [""]}.get(system, ()):
            if name in paths and paths[name].is_relative_to(root):
                folders[name] = point / paths[name].relative_to(root)
    return folders


def _delegate(parent: Path) -> tuple[str, ...]:
    """Turn on the controllers for a version 2 cgroup's children. Returns those that are on."""
    offered = tuple(name for name in CONTROLLERS if name in (parent / "cgroup.controllers").read_text().split())
    try:
        if offered and (parent / "cgroup.procs").read_text().split() == [str(os.getpid())]:
            (parent / LEAF).mkdir(exist_ok=True)
            (parent / LEAF / "cgroup.procs").write_text("0")
        # Where others share the cgroup, the kernel would accept `cpu` alone and then let no process into a child.
        is_root = not (parent / "cgroup.type").exists()
        if not offered or not (is_root or not (parent / "cgroup.procs").read_text()):
            return ()
        (parent / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in offered))
    except OSError:
        return ()
    return offered
