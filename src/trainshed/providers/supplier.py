"""The one door to all providers: off the event loop, blind to others' machines, and discreet about secrets."""

import asyncio
import base64
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from trainshed.api import keys, quantity
from trainshed.api.models.provisioner import Provisioner
from trainshed.providers.command import Programs
from trainshed.providers.interface import (
    LABELS_VARIABLE,
    MACHINE_TAG,
    MACHINE_VARIABLE,
    Instance,
    Order,
    Owner,
    Provider,
    ProviderError,
)

LONGEST_ERROR = 400
_VARIABLE = re.compile(rf"\$(?:\{{({LABELS_VARIABLE}|{MACHINE_VARIABLE})\}}|({LABELS_VARIABLE}|{MACHINE_VARIABLE})\b)")
_WORD = re.compile(r"[\w.+/-]{12,}")
# Not the loop's own threads: those resolve the API server's name, and a slow cloud would cost us the lease.
_THREADS = ThreadPoolExecutor(32, "provider")


class Supplier:
    """Every failure is a ProviderError, whose message anyone may read."""

    def __init__(
        self, settings: Provisioner, owner: Owner, credentials: Mapping[str, str] | None, programs: Path | None
    ) -> None:
        self.settings, self.credentials = settings, credentials
        self._owner, self._programs = owner, programs

    async def list(self) -> dict[str, list[Instance]]:
        """By the machine's name. Only instances that carry all our tags are ever seen, and so ever ended."""
        found: dict[str, list[Instance]] = {}
        for instance in await self._call(lambda: [*self._provider.list()]):
            if self._owner.tags.items() <= instance.tags.items() and MACHINE_TAG in instance.tags:
                found.setdefault(instance.tags[MACHINE_TAG], []).append(instance)
        return found

    async def launch(self, machine: str, node_labels: Mapping[str, str], script: str) -> None:
        labels = ",".join(f"{key}={value}" for key, value in {**node_labels, keys.MACHINE: machine}.items())
        values = {LABELS_VARIABLE: labels, MACHINE_VARIABLE: machine}
        if self.settings.type != "command" and not _VARIABLE.search(script):
            fix = f"passes ${LABELS_VARIABLE} to the kubelet's --node-labels"
            raise ProviderError(f"no machine could join the pool; give it a startupScript that {fix}")
        # As text, because a script may be cloud-config or TOML as well as shell.
        order = Order(machine, labels, _VARIABLE.sub(lambda match: values[match[1] or match[2]], script))
        encoded = base64.b64encode(order.script.encode()).decode()
        await self._call(lambda: self._provider.launch(order), script, encoded)

    async def end(self, instance: Instance) -> None:
        await self._call(lambda: self._provider.end(instance))

    async def _call[T](self, call: Callable[[], T], *secrets: str) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(_THREADS, call)
        except Exception as error:  # Each SDK has a dozen families of errors, and any of them may quote the request.
            message = _redacted(str(error) or type(error).__name__, (*secrets, *(self.credentials or {}).values()))
        raise ProviderError(" ".join(message.split())[:LONGEST_ERROR])

    @cached_property
    def _provider(self) -> Provider:
        """Made in a thread, as importing an SDK takes seconds."""
        settings, owner, credentials = self.settings, self._owner, self.credentials
        if settings.command:
            return Programs(settings.command, owner, credentials, self._programs, spot=settings.spot)
        for sdk in ("botocore", "google"):
            logging.getLogger(sdk).setLevel(logging.WARNING)  # Below that, they log whole requests.
        try:
            if settings.aws:
                from trainshed.providers.aws import Ec2

                return Ec2(settings.aws, owner, credentials, spot=settings.spot)
            from trainshed.providers.gcp import ComputeEngine
        except ImportError:
            fix = f"add it to the operator's image with: pip install 'trainshed[{settings.type}]'"
            raise ProviderError(f"the SDK for {settings.type} is not installed; {fix}") from None
        assert settings.gcp
        gpus = quantity.parse(settings.node_shape.resources.get(keys.GPU, 0), keys.GPU)
        return ComputeEngine(settings.gcp, owner, credentials, spot=settings.spot, gpus=gpus)


def _redacted(text: str, secrets: Iterable[str]) -> str:
    """An error may quote a secret whole, by the line, or only a token from it."""
    pieces = set()
    for secret in secrets:
        lines = (line for line in map(str.strip, secret.splitlines()) if len(line) >= 8)
        pieces |= {secret.strip(), *lines, *_WORD.findall(secret)}
    for piece in sorted(filter(None, pieces), key=len, reverse=True):
        text = text.replace(piece, "[hidden]")
    return text
