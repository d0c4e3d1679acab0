"""A real server, and the commands, driven as a user would."""

import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import time
from base64 import b64decode
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import yaml

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parent.parent
PATIENCE = 60


def eventually(check, what="the condition", timeout=PATIENCE):
    """The first true answer of `check`."""
    deadline = time.monotonic() + timeout
    while not (answer := check()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return answer


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Shed:
    """One TRAINSHED_HOME, with a folder to submit from."""

    def __init__(self, root):
        self.home, self.folder = root / "home", root / "work"
        self.folder.mkdir(parents=True)
        self.env = {name: value for name, value in os.environ.items() if name != "KUBECONFIG"}
        self.env |= {"TRAINSHED_HOME": str(self.home), "PATH": f"{BIN}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
        self.server = None
        self.prefix = []
        """What every command is started through."""
        self.server_log = root / "serve.log"

    def serve(self, *options):
        """Start `trainshed serve`, such as `serve("--gpus", 8)`, and wait until it is ready."""
        with self.server_log.open("a") as log:
            self.server = self.spawn("serve", *options, stderr=log)
        assert "ready" in self.server.stdout.readline(), self.server_log.read_text()
        return self

    def kill(self):
        """SIGKILL for the server that is running, however it was started."""
        pid = self.server_pid()
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: not is_alive(pid))

    def server_pid(self):
        folder = os.open(self.home, os.O_PATH)
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(f"/proc/self/fd/{folder}/socket")
                return connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
        finally:
            os.close(folder)

    def spawn(self, *words, env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": self.folder} | options
        command = [*self.prefix, BIN / "trainshed", *map(str, words)]
        return subprocess.Popen(command, env=self.env | (env or {}), **options)

    def __call__(self, *words, code=0, input=None, **options):
        """Run a command to its end. It must exit with `code`, unless that is None."""
        process = self.spawn(*words, stdin=subprocess.PIPE, **options)
        try:
            stdout, stderr = process.communicate(input, timeout=3 * PATIENCE)
        finally:
            process.kill()
        assert code is None or process.returncode == code, f"{words} gave {process.returncode}:\n{stdout}\n{stderr}"
        return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)

    def json(self, *words):
        return json.loads(self(*words, "-o", "json").stdout)

    def submit(self, name, script, *options):
        """Submit a shell script, detached."""
        return self("run", "-d", "--name", name, *options, "--", "sh", "-c", script).stdout.strip()

    def apply(self, *documents, **options):
        text = "\n---\n".join(d if isinstance(d, str) else yaml.safe_dump(d) for d in documents)
        return self("apply", "-f", "-", input=text, **options)

    def job(self, name, namespace="default"):
        """What `trainshed why -o json` prints, without the cost of a process. Needs a running server."""
        folder = os.open(self.home, os.O_PATH)
        try:
            transport = httpx.HTTPTransport(uds=f"/proc/self/fd/{folder}/socket", verify=False)
            with httpx.Client(transport=transport, timeout=PATIENCE) as client:
                url = f"http://trainshed/trainshed/v1/namespaces/{namespace}/jobs/{name}/why"
                return client.get(url).raise_for_status().json()
        finally:
            os.close(folder)

    def until(self, name, state, namespace="default", **fields):
        """Wait for a job to be in a state, with these values in its other fields."""
        wanted, last = {"state": state, **fields}, {}

        def reached():
            last.update(self.job(name, namespace))
            return all(last[key] == value for key, value in wanted.items())

        try:
            eventually(reached)
        except AssertionError:
            raise AssertionError(f"{name} never reached {wanted}: {last}") from None
        return last

    def read(self, name):
        """Wait for a job to write a line to a file of the submitter's folder."""
        path = self.folder / name
        return eventually(lambda: path.exists() and path.read_text().endswith("\n") and path.read_text(), name).strip()

    def touch(self, name):
        (self.folder / name).touch()

    def kubeconfig(self):
        path = self.folder.parent / "kubeconfig"
        path.write_text(self("kubeconfig").stdout)
        return path

    def api(self):
        """An httpx client for the REST API, over TLS with the user's token."""
        config = yaml.safe_load(self.kubeconfig().read_text())
        cluster, token = config["clusters"][0]["cluster"], config["users"][0]["user"]["token"]
        tls = ssl.create_default_context(cadata=b64decode(cluster["certificate-authority-data"]).decode())
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.Client(base_url=cluster["server"], verify=tls, headers=headers, trust_env=False, timeout=PATIENCE)

    def close(self):
        """End the server and every job."""
        with suppress(OSError):
            self.kill()
        if self.server:
            self.server.kill()
            self.server.communicate()
            self.server = None
        # Stop each pod through its own supervisor, as the server would.
        for folder in self.home.glob("pods/*"):
            descriptor = os.open(folder, os.O_PATH)
            with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(PATIENCE)
                connection.connect(f"/proc/self/fd/{descriptor}/socket")
                connection.send(b"0\n")
                while connection.recv(1024):
                    pass
            os.close(descriptor)

    def logged(self):
        logs = (self.server_log, self.home / "server.log", *self.home.glob("pods/*/supervisor.err"))
        return "".join(path.read_text() for path in logs if path.exists())


@contextmanager
def opened(root, *, faults_expected=False):
    """A Shed whose server has yet to start. Nothing of it outlives the block."""
    shed = Shed(root)
    try:
        yield shed
    finally:
        shed.close()
    assert faults_expected or "Traceback" not in shed.logged(), shed.logged()
