"""A stand-in for NVIDIA's library. A JSON file beside it, named after a GPU, says what is the matter with that."""

import os
import uuid

import pytest

STAND_IN_NVML = """
import json
from pathlib import Path
from types import SimpleNamespace
NVML_ERROR_NOT_SUPPORTED, NVML_ERROR_NO_PERMISSION = 3, 4
NVML_ERROR_LIBRARY_NOT_FOUND, NVML_ERROR_FUNCTION_NOT_FOUND = 12, 13
NVML_MEMORY_ERROR_TYPE_UNCORRECTED, NVML_VOLATILE_ECC = 1, 0
class NVMLError(Exception):
    def __init__(self, value): self.value = value
    def __str__(self): return {15: "GPU is lost"}[self.value]
def nvmlInit(): pass
def nvmlShutdown(): pass
def nvmlDeviceGetCount(): return len(UUIDS)
def nvmlDeviceGetHandleByIndex(index): return index
def nvmlDeviceGetUUID(handle): return UUIDS[handle]
def nvmlDeviceGetHandleByUUID(uuid):
    if _state(uuid).get("lost"): raise NVMLError(15)
    return uuid
def nvmlDeviceGetComputeRunningProcesses(handle):
    return [SimpleNamespace(pid=pid) for pid in _state(handle).get("pids", ()) if Path(f"/proc/{pid}").exists()]
def nvmlDeviceGetTotalEccErrors(handle, errorType, counterType):
    if "ecc" not in _state(handle): raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return _state(handle)["ecc"]
def _state(uuid):
    path = Path(__file__).with_name(uuid)
    return json.loads(path.read_text()) if path.exists() else {}
"""


@pytest.fixture
def cards(tmp_path):
    """Two GPUs, as a stand-in for NVIDIA's library reports them, and the variables that put it in place."""
    uuids = [f"GPU-{uuid.uuid4()}" for _ in range(2)]
    (tmp_path / "pynvml.py").write_text(f"UUIDS = {uuids}\n{STAND_IN_NVML}")
    return uuids, {"PYTHONPATH": os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))}
