"""A whole master.yaml, read and checked."""

from dataclasses import dataclass

from trainshed.api.model import repeats
from trainshed.api.objects import Json
from trainshed.importers.determined.config import AgentManager, KubernetesManager, Manager, Master, Pool, Scheduler
from trainshed.importers.determined.migration import OMITTED_TYPE
from trainshed.importers.determined.providers import Aws, Gcp, read_provider
from trainshed.importers.determined.tasks import Tasks
from trainshed.importers.objects import DEFAULT
from trainshed.importers.report import Report

_TASKS = "task_container_defaults"


@dataclass(frozen=True)
class SitePool:
    name: str
    at: str
    config: Pool
    scheduler: Scheduler
    provider: Aws | Gcp | None
    tasks: dict[str, Tasks]
    """The top-level block and then the pool's, by their place in the file."""


@dataclass(frozen=True)
class Site:
    manager: Manager
    pools: list[SitePool]


def read_site(config: Json, report: Report) -> Site:
    master = report.read(Master, config)
    if master is None:
        raise report.refusal()
    manager = _manager(master.resource_manager, report)
    shared = _tasks(master.task_container_defaults, _TASKS, report)
    inherited = manager.scheduler if isinstance(manager, AgentManager) else Scheduler(type="priority")
    pools = []
    for index, block in enumerate(master.resource_pools or [{"pool_name": DEFAULT}]):
        at = f"resource_pools[{index}]"
        if (pool := report.read(Pool, block, f"{at}.", strict=False)) is None:
            continue
        # A pool's block replaces the manager's whole.
        scheduler = inherited if pool.scheduler is None else report.read(Scheduler, pool.scheduler, f"{at}.scheduler.")
        provider = None if pool.provider is None else read_provider(pool.provider, f"{at}.provider", report)
        tasks = shared | _tasks(pool.task_container_defaults or {}, f"{at}.{_TASKS}", report)
        if scheduler:
            if scheduler.type is None:
                report.note(f"{'resource_manager' if scheduler is inherited else at}.scheduler.type", OMITTED_TYPE)
            pools.append(SitePool(str(pool.pool_name), at, pool, scheduler, provider, tasks))
    for field, message in repeats((f"{pool.at}.pool_name", pool.name) for pool in pools):
        report.refuse(field, message)
    report.settle()
    return Site(manager or Manager(), pools)


def _manager(block: Json, report: Report) -> Manager | None:
    at = "resource_manager."
    match block.get("type") if block else "agent":
        case "agent":
            return report.read(AgentManager, block, at)
        case "kubernetes":
            return report.read(KubernetesManager, block, at)
        case "slurm" | "pbs":
            fix = "join the machines to Kubernetes; of this block, only the default pools are read"
            report.note(f"{at}type", f"is not carried over: jobs are not handed to Slurm or PBS; {fix}")
            return report.read(Manager, {key: block[key] for key in Manager.__struct_fields__ if key in block}, at)
    report.refuse(f"{at}type", "must be agent, kubernetes, slurm or pbs; add `type: agent` if in doubt")
    return None


def _tasks(block: Json, at: str, report: Report) -> dict[str, Tasks]:
    tasks = report.read(Tasks, block, f"{at}.", strict=False)
    return {at: tasks} if tasks else {}
