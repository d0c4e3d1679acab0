"""The site's own programs.

Whoever writes a pool must not thereby run anything at all in the operator, which may start pods anywhere. So a pool
can name only programs in a folder that the operator was started with.
"""

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from trainshed.api.models.provisioner import Command
from trainshed.providers.interface import (
    LABELS_VARIABLE,
    MACHINE_TAG,
    MACHINE_VARIABLE,
    Instance,
    Order,
    Owner,
    Power,
    ProviderError,
)

TIMEOUT = 120
_INHERITED = ("PATH", "HOME", "LANG", "TMPDIR")


class _Listed(msgspec.Struct):
    name: str
    cluster: str
    pool: str
    state: Power = Power.RUNNING


class Programs:
    def __init__(
        self, settings: Command, owner: Owner, credentials: Mapping[str, str] | None, folder: Path | None, *, spot: bool
    ) -> None:
        if folder is None:
            raise ProviderError("this operator runs no programs for pools; start it with --pool-programs DIR")
        self._settings, self._folder = settings, folder
        self._environment = {
            **{name: os.environ[name] for name in _INHERITED if name in os.environ},
            **(credentials or {}),
            "TRAINSHED_CLUSTER": owner.cluster,
            "TRAINSHED_POOL": owner.pool,
            "TRAINSHED_SPOT": str(spot).lower(),
        }

    def launch(self, order: Order) -> None:
        variables = {MACHINE_VARIABLE: order.machine, LABELS_VARIABLE: order.node_labels}
        self._run([*self._settings.launch, order.machine], variables, order.script)

    def list(self) -> Iterator[Instance]:
        try:
            listed = msgspec.json.decode(self._run(self._settings.list, {}), type=tuple[_Listed, ...])
        except msgspec.DecodeError as error:
            expected = 'a JSON list of objects with "name", "cluster" and "pool"'
            raise ProviderError(f"{self._settings.list[0]} must print {expected}: {error}") from None
        for each in listed:
            yield Instance(each.name, each.state, Owner(each.cluster, each.pool).tags | {MACHINE_TAG: each.name})

    def end(self, instance: Instance) -> None:
        self._run([*self._settings.end, instance.id], {MACHINE_VARIABLE: instance.id})

    def _run(self, command: Sequence[str], variables: Mapping[str, str], given: str = "") -> bytes:
        name, *arguments = command
        if name not in os.listdir(self._folder):
            raise ProviderError(f"there is no program {name} in {self._folder}; give the name of a file in that folder")
        with subprocess.Popen(
            [self._folder / name, *arguments],
            env=self._environment | dict(variables),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        ) as process:
            try:
                output, errors = process.communicate(given.encode(), TIMEOUT)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                raise ProviderError(f"{name} did not finish within {TIMEOUT} seconds") from None
        if process.returncode:
            last = errors.decode(errors="replace").strip().rpartition("\n")[2]
            raise ProviderError(f"{name} exited with code {process.returncode}: {last}".removesuffix(": "))
        return output
