"""A container's view of the file system: the machine's, with the container's volumes on top.

It is built in a mount namespace of the container's own. A mount point that the machine lacks is never made there.
Instead its nearest folder is covered by a stand-in, in which each of the folder's entries is mounted again.
"""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

from trainshed.node.libc import check, libc
from trainshed.node.plan import Mount

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _MOVE, _RECURSIVE = 0x1, 0x20, 0x1000, 0x2000, 0x4000
_UNBINDABLE, _PRIVATE, _SLAVE = 0x20000, 0x40000, 0x80000
_DETACH = 2
# The kernel refuses a remount that would drop one of these, and statvfs numbers them as mount does.
_RESTRICTIONS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC


def isolate(*, may_map_user: bool = True) -> None:
    """Give this process mounts of its own. The machine's later mounts still reach it; its own reach nobody."""
    user, group = os.geteuid(), os.getegid()
    if not may_map_user:
        check(libc.unshare(_NEW_MOUNTS), "making a mount namespace")
    elif libc.unshare(_NEW_MOUNTS):
        check(libc.unshare(_NEW_USERS | _NEW_MOUNTS), "making a mount namespace")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("", "/", _SLAVE | _RECURSIVE)


def join(pid: int, *namespaces: str) -> None:
    """See the file system as that process does. It must be a child of the supervisor that has not been reaped."""
    for kind in namespaces:
        with open(f"/proc/{pid}/ns/{kind}") as theirs:
            if os.fstat(theirs.fileno()).st_ino != os.stat(f"/proc/self/ns/{kind}").st_ino:
                check(libc.setns(theirs.fileno(), 0), "entering the container's mounts")


def build(mounts: list[Mount], scratch: Path) -> None:
    """After `isolate`. The stand-ins are kept in `scratch`."""
    scratch.mkdir(parents=True)
    stand_ins: set[Path] = set()
    # Replacing the root cuts off whatever was opened before, so it comes first.
    if any(_nearest(_resolved(mount)) == Path("/") for mount in mounts):
        _cover(Path("/"), scratch / "root")
        stand_ins.add(Path("/"))
    # One volume may hide the path to the next.
    scratch, sources = _pinned(scratch), [mount.source and _pinned(mount.source) for mount in mounts]
    mounted: dict[Path, Mount] = {}
    for mount, source in zip(mounts, sources, strict=True):
        target = _resolved(mount)
        if (nearest := _nearest(target)) != target:
            volume = next((mounted[folder] for folder in target.parents if folder in mounted), None)
            if volume and volume.of_host:
                raise OSError(f"{target} is not in the hostPath volume at {volume.target}; create it there first")
            if not volume and nearest not in stand_ins:
                _cover(nearest, scratch / str(len(stand_ins)))
            stand_ins.update(folder for folder in target.parents if folder.is_relative_to(nearest))
            _make_mount_point(target, is_folder=not source or source.is_dir())
        if source:
            _mount(source, target, _BIND | _RECURSIVE)
        else:
            _mount("tmpfs", target, 0, b"tmpfs")
        mounted[target] = mount
    for target, mount in mounted.items():
        if mount.read_only:
            _mount("", target, _BIND | _REMOUNT | _READ_ONLY | os.statvfs(target).f_flag & _RESTRICTIONS)


def _cover(folder: Path, stand_in: Path) -> None:
    stand_in.mkdir()
    _mount(stand_in, stand_in, _BIND)
    # One of the entries may hold the stand-in itself.
    _mount("", stand_in, _UNBINDABLE)
    for entry in os.scandir(folder) if os.access(folder, os.X_OK) else ():
        with suppress(FileNotFoundError):  # Entries come and go, in /tmp above all.
            if entry.is_symlink():
                (stand_in / entry.name).symlink_to(os.readlink(entry))
            else:
                _make_mount_point(stand_in / entry.name, is_folder=entry.is_dir())
                _mount(entry.path, stand_in / entry.name, _BIND | _RECURSIVE)
    _mount("", stand_in, _PRIVATE)
    if folder == Path("/"):
        os.chdir(stand_in)
        check(libc.pivot_root(b".", b"."), "replacing the root folder")
        check(libc.umount2(b".", _DETACH), "letting go of the old root folder")
    else:
        _mount(stand_in, folder, _MOVE)


def _make_mount_point(path: Path, *, is_folder: bool) -> None:
    (path if is_folder else path.parent).mkdir(parents=True, exist_ok=True)
    if not is_folder:
        path.touch()


def _resolved(mount: Mount) -> Path:
    return Path(os.path.realpath(mount.target))


def _nearest(path: Path) -> Path:
    return next(filter(os.path.exists, (path, *path.parents)))


def _pinned(path: Path) -> Path:
    return Path(f"/proc/self/fd/{os.open(path, os.O_PATH)}")


def _mount(source: str | Path, target: str | Path, flags: int, kind: bytes | None = None) -> None:
    result = libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), None)
    check(result, f"mounting {target}")


def main() -> None:
    """Exits with the reason if this machine does not let pods have mounts."""
    try:
        isolate()
    except OSError as error:
        sys.exit(error.strerror)
