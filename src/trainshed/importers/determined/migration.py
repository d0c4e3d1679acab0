"""Every way in which master.yaml has been written, as the current one.

A value of the wrong type is moved as it is, for the check of the current format to report.
"""

from copy import deepcopy
from typing import Any

from trainshed.api import duration
from trainshed.api.objects import Json
from trainshed.importers.objects import DEFAULT
from trainshed.importers.report import Report

OMITTED_TYPE = "is absent, which means priority today and meant fair_share before 0.33; write the one that you want"

_OLD, _NEW = ("scheduler", "provisioner"), ("resource_manager", "resource_pools")
_RETIRED = ("harness_path", "hyperparameter_importance")
_MANAGER_KEYS = {
    "default_gpu_resource_pool": "default_compute_resource_pool",
    "default_cpu_resource_pool": "default_aux_resource_pool",
    "name": "cluster_name",
    "namespace": "default_namespace",
    "determined_master_ip": "determined_master_host",
}


def modernised(config: Json, report: Report) -> Json:
    config = deepcopy(_master_of(config, report))
    old, new = ([key for key in keys if key in config] for keys in (_OLD, _NEW))
    if old and new:
        fix = "move the old settings under resource_manager.scheduler and resource_pools[].provider, or remove the new"
        report.refuse(old[0], f"is of the old format, and {new[0]} of the new; they cannot be mixed, so {fix}")
    elif old:
        config |= _from_old_format(config, report)
    report.settle()
    for key in _RETIRED:
        if config.pop(key, None) is not None:
            report.note(key, "is dropped: Determined no longer has it; nothing to do")
    _move_preemption_timeout(config, report)
    _modernise_tasks(config, "", report)
    _modernise_manager(config, "", report)
    for index, other in _entries(config.get("additional_resource_managers")):
        _modernise_manager(other, f"additional_resource_managers[{index}].", report)
    return config


def _master_of(config: Json, report: Report) -> Json:
    """devcluster, which starts Determined for its developers, keeps the master's configuration in one of its stages."""
    if "stages" not in config:
        return config
    masters = [(i, _block(stage, "master")) for i, stage in _entries(config["stages"]) if "master" in stage]
    if len(masters) != 1:
        report.refuse("stages", f"has {len(masters)} masters; save the config_file of one by itself, and give that")
        raise report.refusal()
    index, master = masters[0]
    report.note("stages", f"only stages[{index}].master.config_file is read; the rest starts Determined itself")
    return _block(master, "config_file")


def _from_old_format(config: Json, report: Report) -> Json:
    """Takes the old keys out, and returns the new."""
    scheduler, provisioner = (_take_block(config, key, key, report) for key in _OLD)
    backend = _take_block(scheduler, "resource_provider", "scheduler.resource_provider", report)
    report.spellings = {
        "resource_manager.scheduler.fitting_policy": "scheduler.fit",
        "resource_manager.scheduler": "scheduler",
        "resource_manager": "scheduler.resource_provider",
        "resource_pools[0].provider.type": "provisioner.provider",
        "resource_pools[0].provider": "provisioner",
    }
    kind = backend.pop("type", None) or DEFAULT
    if kind == "kubernetes":
        for key in [f"scheduler.{key}" for key in scheduler] + (["provisioner"] if provisioner else []):
            report.note(key, "is dropped: Determined does not use it on Kubernetes; nothing to do")
        return {"resource_manager": {"type": kind, **backend}}
    if kind != DEFAULT:
        report.refuse("scheduler.resource_provider.type", "must be default or kubernetes")

    if scheduler.get("type") is None:
        report.note("scheduler.type", OMITTED_TYPE)
    kept = {"type": scheduler.pop("type", None) or "priority", "fitting_policy": scheduler.pop("fit", None) or "best"}
    for key in ("preemption", "default_priority"):
        if key in scheduler and kept["type"] == "priority":
            report.note(f"scheduler.{key}", "is kept, although Determined overlooks it in the old format; check it")
            kept[key] = scheduler.pop(key)
    for key in [*scheduler, *(f"resource_provider.{key}" for key in backend)]:
        report.note(f"scheduler.{key}", "is dropped: Determined overlooks it; remove it, or check its spelling")
    manager = {"type": "agent", "scheduler": kept}
    manager |= {"default_compute_resource_pool": DEFAULT, "default_aux_resource_pool": DEFAULT}
    pool: Json = {"pool_name": DEFAULT}
    if provisioner:
        pool["provider"] = {"type": provisioner.pop("provider", None) or provisioner.pop("type", None), **provisioner}
    return {"resource_manager": manager, "resource_pools": [pool]}


def _take_block(config: Json, key: str, at: str, report: Report) -> Json:
    block = config.pop(key, None)
    if block is not None and not isinstance(block, dict):
        report.refuse(at, 'must be a mapping; write "key: value" lines below it')
    return block if isinstance(block, dict) else {}


def _move_preemption_timeout(config: Json, report: Report) -> None:
    if (text := _block(config, "__internal").pop("preemption_timeout", None)) is None:
        return
    if not config["__internal"]:
        del config["__internal"]
    try:
        seconds = int(duration.parse(str(text)))
    except ValueError as error:
        report.refuse("__internal.preemption_timeout", str(error))
        return
    tasks = config.get("task_container_defaults") or {}
    if isinstance(tasks, dict) and tasks.get("preemption_timeout") is None:
        config["task_container_defaults"] = tasks | {"preemption_timeout": seconds}


def _modernise_manager(holder: Json, at: str, report: Report) -> None:
    manager = _block(holder, "resource_manager")
    for old, new in _MANAGER_KEYS.items():
        _rename(manager, old, new, f"{at}resource_manager.", report)
    if manager.get("slot_type") == "gpu":
        manager["slot_type"] = "cuda"
    for index, pool in _entries(holder.get("resource_pools")):
        here = f"{at}resource_pools[{index}]."
        _rename(pool, "max_cpu_containers_per_agent", "max_aux_containers_per_agent", here, report, old_wins=True)
        _modernise_tasks(pool, here, report)


def _modernise_tasks(holder: Json, at: str, report: Report) -> None:
    for key in ("image", "environment_variables"):
        by_device = _block(_block(holder, "task_container_defaults"), key)
        _rename(by_device, "gpu", "cuda", f"{at}task_container_defaults.{key}.", report)


def _rename(block: Json, old: str, new: str, at: str, report: Report, *, old_wins: bool = False) -> None:
    if (value := block.pop(old, None)) is None:
        return
    if block.get(new) in (None, "", value):
        block[new] = value
        return
    winner, loser = (old, new) if old_wins else (new, old)
    report.note(at + loser, f"is dropped: {winner} is the same setting, and Determined prefers it; remove one")
    if old_wins:
        block[new] = value


def _block(holder: Json, key: str) -> Json:
    block = holder.get(key)
    return block if isinstance(block, dict) else {}


def _entries(listed: Any) -> list[tuple[int, Json]]:
    return [(i, entry) for i, entry in enumerate(listed if isinstance(listed, list) else ()) if isinstance(entry, dict)]
