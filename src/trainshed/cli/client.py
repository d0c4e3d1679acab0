"""Requests to the embedded server, which is started if it is not running."""

import json
import os
import socket
import sys
import time
from collections.abc import Iterator
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any
from urllib.parse import quote, urlencode

import click

from trainshed import home
from trainshed.files import socket_address

Json = dict[str, Any]

ROOT = "/trainshed/v1"
START_TIMEOUT = 120.0
RETRY_INTERVAL = 0.02
ALREADY_SERVING = 75
"""The exit code of a server that finds another there."""


class Refusal(click.ClickException):
    def __init__(self, status: Json) -> None:
        super().__init__(status["message"])
        self.status = status


class Disconnected(click.ClickException):
    def __init__(self) -> None:
        super().__init__("the server ended before it answered, so this may or may not have been done; try again")


class Client:
    def __init__(self) -> None:
        self.home = home.locate()
        self._has_connected = False

    def get(self, path: str, **query: str | None) -> Any:
        """Reading is safe to repeat, so it outlasts a restart of the server."""
        while True:
            try:
                return self._call("GET", ROOT + path + _query(query))
            except Disconnected:
                time.sleep(RETRY_INTERVAL)

    def post(self, path: str, body: object = None) -> Any:
        return self._call("POST", ROOT + path, json.dumps(body).encode())

    def log(
        self, namespace: str, pod: str, container: str, *, follow: bool, tail: int | None = None
    ) -> Iterator[bytes]:
        """A container's output. Raises Disconnected if the server ends first."""
        query = {"container": container, "follow": "true" if follow else None, "tailLines": tail}
        response = self._send("GET", f"/api/v1/namespaces/{namespace}/pods/{pod}/log{_query(query)}")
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
            # A server that was stopped on purpose takes its socket with it. Whoever stopped it wants it stopped.
            if self._has_connected and not os.path.exists(os.path.join(self.home, "socket")):
                if not told:
                    click.echo("The server was stopped. Jobs go on, and this waits for it to be back.", err=True)
                told = True
                time.sleep(0.2)
            else:
                self._start_server()
        self._has_connected = True
        return connection

    def _start_server(self) -> None:
        import subprocess

        home.prepare(self.home)
        log = os.path.join(self.home, "server.log")
        with open(log, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as output:
            start = output.tell()
            server = subprocess.Popen(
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
            if code is not None or time.monotonic() > deadline:
                with open(log, errors="replace") as output:
                    output.seek(start)
                    said = output.read().strip().removeprefix("Error: ")
                raise click.ClickException(f"the server did not start: {said or f'see {log}'}")
            time.sleep(RETRY_INTERVAL)


def job_path(namespace: str, name: str) -> str:
    return f"/namespaces/{segment(namespace)}/jobs/{segment(name)}"


def segment(text: str) -> str:
    """Users' text as one step of a path."""
    if not text.strip("."):
        raise click.ClickException(f'"{text}" is not a name')
    return quote(text, safe="", errors="surrogateescape")


def _query(fields: dict[str, Any]) -> str:
    given = {name: value for name, value in fields.items() if value is not None}
    return "?" + urlencode(given, errors="surrogateescape") if given else ""
