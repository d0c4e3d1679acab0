"""The server's folder is a small file system, in a mount namespace that ends with the test."""

import errno
import os
import subprocess
from pathlib import Path

import pytest

from tests.e2e.test_recovery import counted, starts, until
from tests.shed import eventually, is_alive, opened


@pytest.fixture
def cramped(tmp_path):
    mount = 'mount -t tmpfs -o size=8m,mode=700 none "$0" && echo mounted && exec cat'
    (tmp_path / "home").mkdir()
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path / "home"]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder,
        opened(tmp_path) as shed,
    ):
        assert holder.stdout.readline() == b"mounted\n"
        shed.prefix = ["nsenter", f"-t{holder.pid}", "-U", "-m", "--preserve-credentials", f"--wd={shed.folder}"]
        shed.home = Path(f"/proc/{holder.pid}/root{shed.home}")
        yield shed.serve("--gpus", 8, "--cpus", 16)
        (shed.home / "filler").unlink(missing_ok=True)  # A supervisor does not end until it can say so on the disk.


def settle(shed):
    """Events and queues' status are written a little later, and must not be what meets the full disk."""
    api, versions = shed.api(), []

    def quiet():
        versions.append(api.get("/api/v1/namespaces").json()["metadata"]["resourceVersion"])
        return len(versions) > 150 and versions[-1] == versions[-150]

    eventually(quiet)


def fill(path):
    with path.open("wb", buffering=0) as file, pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        while True:
            file.write(bytes(1 << 16))


def test_r7_a_full_disk_fails_a_submission_clearly_and_harms_nothing(cramped):
    shed, filler = cramped, cramped.home / "filler"
    shed.submit("lives", counted("lives", f"{until('full')}; seq 50000; echo > wrote; {until('go')}"), "--gpus", 4)
    shed.submit("ends", counted("ends", f"{until('full')}; exit 3"), "--gpus", 4)
    shed.submit("waits", counted("waits", "true"), "--gpus", 8)
    for name in ("lives", "ends"):
        shed.until(name, "Running")
    settle(shed)
    fill(filler)

    complaints = [shed("run", "-d", "--name", "refused", "--", "true", code=1).stderr]
    shed.server.wait()
    shed.touch("full")
    shed.read("wrote")
    eventually(lambda: not is_alive(starts(shed, "ends")[0]))
    complaints.append(shed("wait", "lives", code=1).stderr)
    # Room enough for a server to begin starting, and not for it to work.
    for pages in (1, 8):
        os.truncate(filler, filler.stat().st_size - 4096 * pages)
        complaints.append(shed("run", "-d", "--name", "refused", "--", "true", code=1).stderr)

    for said in complaints:
        assert "cannot be written" in said
        assert "make room" in said
    filler.unlink()
    shed("wait", "ends", code=3)
    assert {job["name"]: job["state"] for job in shed.json("jobs")} == {
        "lives": "Running",
        "ends": "Failed",
        "waits": "Queued",
    }
    shed.touch("go")
    shed("run", "--name", "refused", "--gpus", 8, "--", "true")
    assert [len(starts(shed, name)) for name in ("lives", "ends", "waits")] == [1, 1, 1]


def test_r7_a_cancel_that_could_not_be_stored_stops_nothing(cramped):
    cramped.submit("lives", counted("lives", until("go")))
    cramped.until("lives", "Running")
    settle(cramped)
    fill(cramped.home / "filler")

    assert "nothing was stored" in cramped("cancel", "lives", code=1).stderr

    cramped.server.wait()
    (cramped.home / "filler").unlink()
    cramped.touch("go")
    cramped("wait", "lives")


def test_r7_a_last_write_that_was_cut_short_loses_only_itself(shed):
    log = shed.home / "store.db-wal"
    shed.submit("lives", counted("lives", until("go")), "--gpus", 8)
    shed.submit("waits", counted("waits", "true"), "--gpus", 8)
    shed.until("lives", "Running")
    acknowledged = log.stat().st_size
    shed("run", "-d", "--name", "torn", "--gpus", 8, "--", "true")
    shed.kill()

    # As if the power had gone part of the way through the first page of the next commit.
    os.truncate(log, acknowledged + 1000)

    assert [(job["name"], job["state"]) for job in shed.json("jobs")] == [("lives", "Running"), ("waits", "Queued")]
    shed.touch("go")
    shed("wait", "waits")
    assert [len(starts(shed, name)) for name in ("lives", "waits")] == [1, 1]
