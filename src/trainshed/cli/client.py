"""What the commands ask, and how they ask it of the embedded server, which is started if it is not running."""

import json
import os
import socket
import sys
import time
from collections.abc import Iterator
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any, Protocol
lazy import subprocess
lazy from urllib.parse import quote, urlencode

import click

from trainshed import home
from trainshed.cli import options
from trainshed.files import socket_address
lazy from trainshed.api import submission
lazy from trainshed.cli.kubernetes.client import KubernetesClient

Json = dict[str, Any]

ROOT = "/trainshed/v1"
START_TIMEOUT = 120.0
RETRY_INTERVAL = 0.02
ALREADY_SERVING = 75
"""The exit code of a server that finds another there."""
NO_ROOM = os.EX_IOERR
"""That of one that cannot write to its folder."""


class Refusal(click.ClickException):
    def __init__(self, status: Json) -> None:
        super().__init__(status["message"])
        self.status = status


class Disconnected(click.ClickException):
    def __init__(self) -> None:
        super().__init__("the server ended before it answered, so this may or may not have been done; try again")


class Client(Protocol):
    """Answers are those of `server.views` and `server.desk`. Any method may raise Refusal."""

    namespace: str
    flags: str
    """What the user must add to another command, to reach the same place."""
    is_local: bool

    def jobs(self, *, everywhere: bool, active: bool = False) -> list[Json]: ...

    def listing(self, what: str) -> list[Json]:
        """Of queues, pools, nodes or runtimes."""

    def job(self, name: str, *, after: str | None = None) -> Json:
        """With `after`, the answer waits a while for the job to change from that version."""

    def why(self, name: str) -> Json: ...

    def usage(self, since: float, until: float) -> list[Json]: ...

    def sign_in_link(self) -> str: ...

    def order(self, verb: str, name: str) -> Json:
        """Cancel, hold or release a job."""

    def move(self, name: str, to: dict[str, str | None]) -> list[str]:
        """Give a waiting job another `pool`, `queue` or `priority`. Returns warnings."""

    def queue(self, verb: str, name: str, gpus: int | None = None, grants: Json | None = None) -> None:
        """`grants` are the annotations that say who may use it."""

    def node(self, verb: str, name: str, gpu: str | None) -> None:
        """Drain, disable or enable a node, or one of its GPUs."""

    def apply(self, documents: list[Json], *, dry_run: bool, create_only: bool, in_folder: bool) -> list[Json]: ...

    def delete(self, documents: list[Json]) -> list[Json]: ...

    def log(self, pod: str, container: str, *, follow: bool, tail: int | None = None) -> Iterator[bytes]:
        """A container's output. Raises Disconnected if it is cut short."""


def connect(namespace: str | None = None) -> Client:
    """Kubernetes is used only when asked for: KUBECONFIG and ~/.kube/config alone choose nothing."""
    ctx = click.get_current_context()
    chosen = ctx.meta.get(options.CLUSTER, {})
    kubeconfig = chosen.get("kubeconfig") or os.environ.get("TRAINSHED_KUBECONFIG")
    if not kubeconfig and not chosen:
        return EmbeddedClient(namespace)

    client = KubernetesClient(kubeconfig, chosen, namespace)
    ctx.call_on_close(client.close)
    return client


class EmbeddedClient:
    is_local = True

    def __init__(self, namespace: str | None = None) -> None:
        self.home = home.locate()
        self.namespace = "default" if namespace is None else namespace
        self.flags = "" if self.namespace == "default" else f" -n {namespace}"
        self._has_connected = False
        self._server: subprocess.Popen[bytes] | None = None

    def jobs(self, *, everywhere: bool, active: bool = False) -> Any:
        return self.get("/jobs", namespace=None if everywhere else self.namespace, active="true" if active else None)

    def listing(self, what: str) -> Any:
        return self.get(f"/{what}")

    def usage(self, since: float, until: float) -> Any:
        return self.post("/usage", {"since": since, "until": until})

    def sign_in_link(self) -> Any:
        return self.post("/sign-in")

    def job(self, name: str, *, after: str | None = None) -> Any:
        return self.get(self._job_path(name), after=after)

    def why(self, name: str) -> Any:
        return self.get(f"{self._job_path(name)}/why")

    def order(self, verb: str, name: str) -> Any:
        return self.post(f"{self._job_path(name)}/{verb}")

    def move(self, name: str, to: dict[str, str | None]) -> Any:
        return self.post(f"{self._job_path(name)}/move", to)

    def node(self, verb: str, name: str, gpu: str | None) -> None:
        self.post(f"/nodes/{segment(name)}/{verb}", {"gpu": gpu})

    def queue(self, verb: str, name: str, gpus: int | None = None, grants: Json | None = None) -> None:
        self.post(
            f"/queues/{segment(name)}/{verb}", {"gpus": gpus, "namespace": self.namespace, "grants": grants or {}}
        )

    def apply(self, documents: list[Json], *, dry_run: bool, create_only: bool, in_folder: bool) -> Any:

        batch = {"documents": documents, "namespace": self.namespace, "dry_run": dry_run, "create_only": create_only}
        return self.post("/apply", batch | {"submission": submission.capture(in_folder=in_folder)})

    def delete(self, documents: list[Json]) -> Any:
        return self.post("/delete", {"documents": documents, "namespace": self.namespace})

    def get(self, path: str, **query: str | None) -> Any:
        """Reading is safe to repeat, so it outlasts a restart of the server."""
        while True:
            try:
                return self._call("GET", ROOT + path + _query(query))
            except Disconnected:
                time.sleep(RETRY_INTERVAL)

    def post(self, path: str, body: object = None) -> Any:
        return self._call("POST", ROOT + path, json.dumps(body).encode())

    def log(self, pod: str, container: str, *, follow: bool, tail: int | None = None) -> Iterator[bytes]:
        query = {"container": container, "follow": "true" if follow else None, "tailLines": tail}
        response = self._send("GET", f"/api/v1/namespaces/{self.namespace}/pods/{pod}/log{_query(query)}")
        try:
            with response:
                while data := response.read1(1 << 16):
                    yield data
        except (OSError, HTTPException) as error:
            raise Disconnected from error

    def is_serving(self) -> bool:
        if connection := self._try_connecting():
            connection.close()
        return connection is not None

    def _job_path(self, name: str) -> str:
        return f"/namespaces/{segment(self.namespace)}/jobs/{segment(name)}"

    def _call(self, method: str, target: str, body: bytes | None = None) -> Any:
        try:
            with self._send(method, target, body) as response:
                return json.load(response)
        except (OSError, HTTPException) as error:
            raise Disconnected from error

    def _send(self, method: str, target: str, body: bytes | None = None) -> HTTPResponse:
        connection = HTTPConnection("trainshed")
        connection.sock = self._connect()
        try:
            connection.request(method, target, body, {"Content-Type": "application/json", "Connection": "close"})
            response = connection.getresponse()
            if response.status >= 400:
                with response:
                    raise Refusal(json.load(response))
        except (OSError, HTTPException) as error:
            raise Disconnected from error
        return response

    def _try_connecting(self) -> socket.socket | None:
        connection = socket.socket(socket.AF_UNIX)
        try:
            home.check_owner(self.home)
            with socket_address(self.home) as address:
                connection.connect(address)
        except OSError:
            connection.close()
            return None
        return connection

    def _connect(self) -> socket.socket:
        told = False
        while (connection := self._try_connecting()) is None:
            is_system = home.is_system(self.home)
            if is_system and not self._has_connected:
                raise click.ClickException(
                    f"this machine's server, in {self.home}, is not running; "
                    "an administrator can start it with `sudo systemctl start trainshed`"
                )
            # A server that was stopped on purpose takes its socket with it. Whoever stopped it wants it stopped.
            if is_system or (self._has_connected and not os.path.exists(os.path.join(self.home, "socket"))):
                if not told:
                    click.echo("The server was stopped. Jobs go on, and this waits for it to be back.", err=True)
                told = True
                time.sleep(0.2)
            else:
                self._start_server()
        self._has_connected = True
        return connection

    def _start_server(self) -> None:

        # One that gets as far as serving and then finds no room would be started again for ever.
        self._check_room()
        home.prepare(self.home)
        log = os.path.join(self.home, "server.log")
        with open(log, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as output:
            start = output.tell()
            server = self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", "trainshed", "serve", "--as-before"],
                env=os.environ | {"TRAINSHED_HOME": self.home},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        deadline = time.monotonic() + START_TIMEOUT
        while not self.is_serving():
            # Another command's server got there first; or the last one is still ending, and we must try again.
            if (code := server.poll()) == ALREADY_SERVING or (code is not None and code < 0):
                time.sleep(RETRY_INTERVAL * 5)
                return
            self._check_room()
            if code is not None or time.monotonic() > deadline:
                with open(log, errors="replace") as output:
                    output.seek(start)
                    said = output.read().strip().removeprefix("Error: ")
                raise click.ClickException(f"the server did not start: {said or f'see {log}'}")
            time.sleep(RETRY_INTERVAL)

    def _check_room(self) -> None:
        if self._server and self._server.poll() == NO_ROOM:
            raise click.ClickException(f"the server cannot run, because {home.unwritable(self.home, 'it is full')}")


def segment(text: str) -> str:
    """Users' text as one step of a path."""
    if not text.strip("."):
        raise click.ClickException(f'"{text}" is not a name')
    return quote(text, safe="", errors="surrogateescape")


def _query(fields: dict[str, Any]) -> str:
    given = {name: value for name, value in fields.items() if value is not None}
    return "?" + urlencode(given, errors="surrogateescape") if given else ""
