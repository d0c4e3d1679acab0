"""The embedded server's folder: where it is, what is in it, and who may use it."""

import fcntl
import os
import stat

_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "afs", "wekafs", "fuse.sshfs")


class HomeError(Exception):
    pass


class AlreadyServing(HomeError):
    pass


def locate() -> str:
    if named := os.environ.get("TRAINSHED_HOME"):
        return os.path.abspath(os.path.expanduser(named))
    usual = os.path.join(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "trainshed")
    return f"/var/tmp/trainshed-{os.geteuid()}" if _network_file_system(usual) else usual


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
    if os.stat(home).st_uid != os.geteuid():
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
