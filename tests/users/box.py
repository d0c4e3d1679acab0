"""A shared machine with real Unix users, who exist only in a mount namespace of the test's own."""

import copy
import os
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.node.pods import Api
from tests.shed import BIN, ROOT, opened
from trainshed.node import mounts
from trainshed.node.plan import Mount

UIDS = {"ada": 61001, "bob": 61002, "olga": 61003}
GROUPS = {"vision": (61101, "ada"), "operators": (61102, "olga")}
SERVERS_SECRET = "hunter2-of-the-server"


def need(condition, what):
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"this needs {what}")


class Box:
    """`box.root`, `box.ada` and so on are Sheds with one home, each of which runs commands as that user."""

    def __init__(self, shed, holder):
        self._enter = ["nsenter", f"--mount=/proc/{holder}/ns/mnt"]
        self.root, self.top = shed, shed.home.parent
        for name, uid in UIDS.items():
            user = copy.copy(shed)
            user.folder = self.top / name / "work"
            user.folder.mkdir(parents=True)
            user.folder.parent.chmod(0o700)
            for folder in (user.folder, user.folder.parent):
                os.chown(folder, uid, uid)
            user.prefix = self.prefix(name, user.folder)
            user.env = shed.env | {"HOME": str(user.folder.parent), "PATH": f"{BIN}:/usr/bin:/bin"}
            setattr(self, name, user)
        shed.prefix = [*self._enter, "env", "-C", shed.folder]
        shed.env = shed.env | {"SERVERS_SECRET": SERVERS_SECRET}
        self._apis = {}

    def prefix(self, name, folder="/"):
        uid = UIDS.get(name, 0)
        return [*self._enter, "setpriv", f"--reuid={uid}", f"--regid={uid}", "--init-groups", "env", "-C", folder]

    def shell(self, name, script):
        return subprocess.run([*self.prefix(name), "sh", "-c", script], capture_output=True, text=True)

    def api(self, name):
        if name not in self._apis:
            self._apis[name] = Api(getattr(self, name))
        return self._apis[name]


@contextmanager
def shared(top, *emptied):
    """A Box whose server has yet to start. The `emptied` folders are empty in it, and nobody else sees them change."""
    need(os.geteuid() == 0, "root, to act as other users")
    top.chmod(0o755)
    users = "".join(f"{name}:x:{uid}:{uid}::{top / name}:/bin/sh\n" for name, uid in UIDS.items())
    groups = {name: (uid, "") for name, uid in UIDS.items()} | GROUPS
    lines = "".join(f"{name}:x:{gid}:{members}\n" for name, (gid, members) in groups.items())
    (top / "passwd").write_text(Path("/etc/passwd").read_text() + users)
    (top / "group").write_text(Path("/etc/group").read_text() + lines)
    command = [sys.executable, "-m", __name__, top, *emptied]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        need(holder.stdout.readline(), "a mount namespace")
        with opened(top) as shed:
            yield Box(shed, holder.pid)


def _hold(top, *emptied):
    """Python and the test's folder may lie beneath folders that only root can enter. Open stand-ins cover those."""
    named = [Path(path) for path in (sys.base_prefix, sys.prefix, ROOT, top)]
    needed = [*named, *(path.resolve() for path in named)]
    closed = {
        path: folder
        for path in needed
        for folder in path.parents
        if not folder.stat().st_mode & stat.S_IXOTH  # The outermost one wins.
    }
    wanted = [Mount(Path(top, name), Path("/etc", name)) for name in ("passwd", "group")]
    wanted += [Mount(None, Path(folder)) for folder in (*set(closed.values()), *emptied)]
    wanted += [Mount(path, path) for path in closed]
    os.umask(0o022)
    mounts.isolate()
    mounts.build(wanted, Path(top, "stand-ins"))
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _hold(*sys.argv[1:])
