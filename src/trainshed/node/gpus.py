"""The machine's GPUs, and the claims that keep two servers on it from handing out the same one."""

import logging
import socket
from pathlib import Path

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
