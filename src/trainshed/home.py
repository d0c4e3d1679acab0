"""The embedded server's folder: where it is, what is in it, and who may use it."""

import fcntl
import os
import stat

from trainshed.files import StrPath

SYSTEM_HOME = "/var/lib/trainshed"

_SYSTEM_MARK = "system"
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "afs", "wekafs", "fuse.sshfs")


class HomeError(Exception):
    pass


class AlreadyServing(HomeError):
    pass


def unwritable(home: StrPath, cause: object) -> str:
    return f"{home} cannot be written ({cause}); make room on its disk. Stored jobs are safe, and running ones go on"


def locate(*, system: bool = False) -> str:
    if named := os.environ.get("TRAINSHED_HOME"):
        return os.path.abspath(os.path.expanduser(named))
    if system or is_system(SYSTEM_HOME):
        return SYSTEM_HOME
    usual = os.path.join(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "trainshed")
    return f"/var/tmp/trainshed-{os.geteuid()}" if _network_file_system(usual) else usual


def is_system(home: str) -> bool:
    """Whether it is the folder of a server for every user."""
    mark = os.path.join(home, _SYSTEM_MARK)
    return os.path.exists(mark) and not any(
        os.stat(p).st_uid or os.stat(p).st_mode & _OTHERS_WRITE for p in (home, mark)
    )


def prepare_system(home: str) -> None:
    """As `prepare`, for root. Users can pass through the folder, to the socket and to what is theirs, and no more."""
    umask = os.umask(0o022)
    try:
        prepare(home)
        if fault := fault_on_the_way(os.path.dirname(home), listed=False):
            raise HomeError(f"{home} cannot serve every user, because {fault}; set TRAINSHED_HOME to another folder")
        if os.listdir(home) and not (is_system(home) or os.path.exists(os.path.join(home, "store.db"))):
            raise HomeError(f"{home} holds other files; set TRAINSHED_HOME to a new folder")
        os.chmod(home, 0o711)
        open(os.path.join(home, _SYSTEM_MARK), "a").close()
    finally:
        os.umask(umask)


def fault_in(path: str, *, listed: bool = True) -> str | None:
    """Why root could not trust this file, or other users not use it. A folder may be only passed through."""
    status = os.lstat(path)
    mode, is_folder = status.st_mode, stat.S_ISDIR(status.st_mode)
    if status.st_uid:
        return f"{path} does not belong to root"
    if stat.S_ISLNK(mode):
        return None
    writers = mode & (_OTHERS_WRITE if status.st_gid else stat.S_IWOTH)
    if writers and not (mode & stat.S_ISVTX and is_folder and not listed):
        return f"other users can write to {path}"
    if "__pycache__" in path.split(os.sep):  # Python does without what it cannot read there.
        return None
    needed = stat.S_IROTH * listed | stat.S_IXOTH * is_folder
    return None if mode & needed == needed else f"other users cannot read {path}"


def fault_on_the_way(path: str, *, listed: bool = True) -> str | None:
    """The same of a path, of each folder above it, and of wherever their links lead."""
    parent = os.path.dirname(path)
    fault = fault_on_the_way(parent, listed=False) if parent != path else None
    if fault or not os.path.lexists(path):
        return fault
    if os.path.islink(path) and os.path.exists(path):
        target = os.path.normpath(os.path.join(os.path.realpath(parent), os.readlink(path)))
        return fault_in(path) or fault_on_the_way(target, listed=listed)
    return fault_in(path, listed=listed)


def prepare(home: str) -> None:
    """Make the folder if need be. Refuse one in which the store would be neither safe nor private."""
    if kind := _network_file_system(home):
        raise HomeError(f"{home} is on {kind}, where SQLite is unsafe; set TRAINSHED_HOME to a folder on a local disk")
    try:
        os.makedirs(home, mode=0o700, exist_ok=True)
        check_owner(home)
        # A folder that holds other things as well keeps its mode. All that we put in it is private anyway.
        if not os.listdir(home):
            os.chmod(home, 0o700)
    except OSError as error:
        raise HomeError(f"cannot use {home}: {error.strerror}; set TRAINSHED_HOME to another folder") from error
    if os.stat(home).st_mode & stat.S_IWOTH:
        raise HomeError(f"anyone can write to {home}; set TRAINSHED_HOME to a folder of your own")


def check_owner(home: str) -> None:
    """Whoever owns the folder owns the socket, and would be sent our environment."""
    if os.stat(home).st_uid != os.geteuid() and not is_system(home):
        raise HomeError(f"{home} belongs to another user; set TRAINSHED_HOME to a folder of your own")


def lock(home: str) -> int:
    """Become the folder's one server, until the descriptor is closed. systemd-tmpfiles spares a locked folder too."""
    descriptor = os.open(home, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise AlreadyServing(f"a server is already running on {home}; end it with `trainshed stop`") from None
    return descriptor


def _network_file_system(path: str) -> str | None:
    path, kind, longest = os.path.realpath(path) + "/", "", 0
    with open("/proc/self/mounts", errors="replace") as mounts:
        for line in mounts:
            _, point, system = line.split()[:3]
            point = point.replace("\\040", " ").rstrip("/") + "/"
            if path.startswith(point) and len(point) >= longest:
                kind, longest = system, len(point)
    return kind if kind.startswith(_NETWORK_FILE_SYSTEMS) else None
