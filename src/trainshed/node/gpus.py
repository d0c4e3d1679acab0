"""The machine's GPUs, and the claims that keep two servers on it from handing out the same one."""

import logging
import socket
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pynvml

log = logging.getLogger(__name__)

_CLAIM = "trainshed-gpu-"


def discover() -> list[str]:
    """UUIDs, which mean the same card to every tool. Indices do not: CUDA and NVML number cards differently."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            log.warning("no GPU can be used, because NVIDIA's driver does not answer: %s", error)
        return []
    found = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            found.append(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)))
        except pynvml.NVMLError as error:
            log.warning("GPU %d is left out: %s", index, error)
    pynvml.nvmlShutdown()
    return found


def devices(declared: int | None) -> list[str]:
    """The ids to hand out. Those declared beyond the real GPUs are indices, which name no card."""
    real = discover()
    return real if declared is None else [*real[:declared], *map(str, range(len(real), declared))]


class Finding(NamedTuple):
    fault: str = ""
    pids: tuple[int, ...] = ()
    """The processes that compute on it. A display server does not, and so leaves its GPU free."""

    @property
    def obstacle(self) -> str:
        """Why it cannot be handed out, given that no job of ours holds it."""
        if self.fault:
            return f"unhealthy: {self.fault}"
        return f"busy with process {min(self.pids)}, which is not a job's on that GPU" if self.pids else ""


def inspect(uuids: Iterable[str]) -> dict[str, Finding]:
    return {uuid: _inspect(uuid) for uuid in uuids}


def _inspect(uuid: str) -> Finding:
    try:
        _open_driver()
        card = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        pids = tuple(p.pid for p in _where_supported(pynvml.nvmlDeviceGetComputeRunningProcesses, card) or ())
        since_reset = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        if _where_supported(pynvml.nvmlDeviceGetTotalEccErrors, card, *since_reset):
            return Finding("its memory has had errors that could not be corrected, and it needs a reset", pids)
    except pynvml.NVMLError as error:
        return Finding(str(error))
    return Finding(pids=pids)


@cache
def _open_driver() -> None:
    """Once, because without persistence mode it takes seconds."""
    pynvml.nvmlInit()


def _where_supported(query: Callable[..., Any], *arguments: object) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in (
            pynvml.NVML_ERROR_NOT_SUPPORTED,
            pynvml.NVML_ERROR_NO_PERMISSION,
            pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
        ):
            return None
        raise


def is_real(device: str) -> bool:
    return not device.isdigit()


def claim(device: str) -> socket.socket:
    """Take a GPU, machine-wide, until the socket is closed. Raises OSError if it is taken.

    An abstract socket needs no file that all users can write, and the kernel frees it however its holder dies.
    """
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(f"\0{_CLAIM}{device}")
    except OSError:
        holder.close()
        raise
    return holder


def claimed() -> set[str]:
    lines = Path("/proc/net/unix").read_text(errors="replace").splitlines()
    return {device for line in lines if (device := line.partition(f" @{_CLAIM}")[2])}
