"""A site's pools as ResourcePools, with the priorities and Secrets that they refer to."""

from collections.abc import Iterator, Mapping, Sequence

from trainshed.api import keys
from trainshed.api.kinds import RESOURCE_POOL, WORKLOAD_PRIORITY_CLASS
from trainshed.api.objects import Json
from trainshed.importers.determined.config import DEFAULT_PRIORITY, KubernetesManager, Scheduler
from trainshed.importers.determined.providers import provisioner
from trainshed.importers.determined.site import Site, SitePool
from trainshed.importers.determined.tasks import task_defaults
from trainshed.importers.objects import DEFAULT, document, given, kubernetes_names
from trainshed.importers.report import Report

_POLICIES = {"fair_share": "FairShare", "round_robin": "RoundRobin"}


def pool_objects(
    site: Site, gpus: Mapping[str | None, int], namespaces: Sequence[str], report: Report
) -> Iterator[Json]:
    names = kubernetes_names((pool.name for pool in site.pools), taken=[keys.SHARED], dot="-")
    defaults = _default_pools(site, report)
    machines = _machines(site, defaults.get("Compute"), gpus, names, report)
    kubernetes = site.manager if isinstance(site.manager, KubernetesManager) else None
    for priority in sorted({_priority(pool.scheduler) for pool in site.pools if pool.scheduler.type not in _POLICIES}):
        description = f"Determined's priority {priority}"
        yield document(WORKLOAD_PRIORITY_CLASS, _class_name(priority), value=100 - priority, description=description)
    for pool in site.pools:
        if (name := names[pool.name]) != pool.name:
            report.note(f"{pool.at}.pool_name", f"cannot be a name here; have jobs ask for {name}")
        roles = [role for role, chosen in defaults.items() if chosen is pool]
        growth, scripts = provisioner(pool.provider, name, f"{pool.at}.provider", report) if pool.provider else ({}, [])
        device = kubernetes.slot_type if kubernetes else "cuda"
        has_no_gpus = keys.GPU not in growth["nodeShape"]["resources"] if growth else roles == ["Aux"]
        tasks, secrets = task_defaults(pool.tasks, name, "cpu" if has_no_gpus else device, namespaces, report)
        spec = machines.get(pool.name, {}) | given(
            description=str(pool.config.description),
            defaultFor=roles,
            scheduler=_scheduler(pool.scheduler),
            placement={"fittingPolicy": pool.scheduler.fitting_policy.title()},
            maxAuxPerNode=pool.config.max_aux_containers_per_agent,
            gangScheduler="coscheduling" if kubernetes and kubernetes.default_scheduler else None,
            taskDefaults=tasks,
            provisioner=growth,
        )
        yield from (*scripts, *secrets, document(RESOURCE_POOL, name, spec=spec))


def _priority(scheduler: Scheduler) -> int:
    return scheduler.default_priority or DEFAULT_PRIORITY


def _class_name(priority: int) -> str:
    return f"determined-{priority}"


def _scheduler(scheduler: Scheduler) -> Json:
    if scheduler.type in _POLICIES:
        return {"type": _POLICIES[scheduler.type]}
    default = _class_name(_priority(scheduler))
    return {"type": "Priority", "preemption": bool(scheduler.preemption), "defaultPriority": default}


def _default_pools(site: Site, report: Report) -> dict[str, SitePool]:
    manager, by_name = site.manager, {pool.name: pool for pool in site.pools}
    wanted = {"Compute": manager.default_compute_resource_pool, "Aux": manager.default_aux_resource_pool}
    found = {}
    for role, name in {} if manager.no_default_resource_pools else wanted.items():
        at, pool = f"resource_manager.default_{role.lower()}_resource_pool", by_name.get(str(name or DEFAULT))
        if pool is None:
            report.note(at, f'there is no pool "{name or DEFAULT}"; name one that exists, or have jobs use --pool')
        elif role == "Aux" and not pool.config.max_aux_containers_per_agent:
            report.note(at, f"pool {pool.name} takes no jobs without GPUs; raise its max_aux_containers_per_agent")
        else:
            found[role] = pool
    return found


def _machines(
    site: Site, compute: SitePool | None, gpus: Mapping[str | None, int], names: Mapping[str, str], report: Report
) -> dict[str, Json]:
    """What says which machines, or which of one machine's GPUs, each fixed pool has. The file does not."""
    fixed = {pool.name: pool for pool in site.pools if not pool.provider}
    # An agent that names no pool joins `default`.
    main = next((name for name in (DEFAULT, compute and compute.name, *fixed) if name and name in fixed), None)
    found: dict[str, Json] = {main: {"nodeSelector": {}}} if main else {}
    shares = {}
    for asked, count in gpus.items():
        name = main if asked is None else asked
        if name is None:
            report.note("--gpus", "is not used: every pool has a provider, which says how large it is; leave it out")
        elif name not in fixed or name in shares:
            report.refuse(
                f"--gpus {name}={count}", f"name each once, and only fixed pools: {', '.join(fixed) or 'none'}"
            )
        else:
            shares[name] = count
    first = 0
    for name, count in shares.items():
        found[name] = {"gpus": list(range(first, first + count))}
        first += count
    for name, pool in fixed.items():
        if name not in found:
            label = f"label its nodes {keys.POOL}={names[name]}"
            report.note(pool.at, f"pool {name} has no machines yet; {label}, or on one machine give --gpus {name}=N")
    return found
