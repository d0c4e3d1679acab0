"""MPI: a launcher that runs mpirun, and nodes in which it starts the ranks."""

from dataclasses import replace

from trainshed.api import keys
from trainshed.api.objects import annotations_of, dig, name_of
from trainshed.jobs.containers import gpus_of
from trainshed.jobs.gang import Policy, Role
from trainshed.jobs.mpirun import LAUNCHER, OPEN_MPI_VARIABLES, ROOT_SSH, Mpi, after_workers
from trainshed.jobs.policies.training import NODE, Roles, Training, node_container, with_trainer


def read(training: Training) -> tuple[Policy, Roles]:
    training.reserve("mpi", OPEN_MPI_VARIABLES)
    settings, roles, name = training.settings, training.roles, name_of(training.job)
    launcher_works = bool(settings.get("runLauncherAsNode"))
    launcher, node = roles[LAUNCHER], roles[NODE]
    if launcher_works:
        launcher, node = (with_trainer(r, dig(training.job, "spec", "trainer", default={})) for r in (launcher, node))
    hosts = roles[training.trainer].count
    if hosts == 0:
        training.findings.refuse("spec.trainer.numNodes", "mpirun would have no host; ask for at least one")
    if not _waits_for_launcher(roles):
        launcher = after_workers(launcher, NODE)
    ranked = {LAUNCHER: _sized(launcher, 1), NODE: _sized(node, max(hosts - launcher_works, 0))}
    policy = Mpi(
        worker=NODE,
        containers=dict.fromkeys(ranked, NODE),
        slots=_slots(training, gpus_of(node_container(node))),
        launcher_works=launcher_works,
        implementation=settings.get("mpiImplementation") or "OpenMPI",
        ssh_path=settings.get("sshAuthMountPath") or ROOT_SSH,
        config_map=f"{name}-mpi-hostfile",
        secret=f"{name}-mpi-ssh-auth",
    )
    return policy, ranked | {other: roles[other] for other in roles if other not in ranked}


def _sized(role: Role, count: int) -> Role:
    return replace(role, count=count, min_count=count, count_field="spec.trainer.numNodes")


def _slots(training: Training, gpus: int) -> int:
    if word := annotations_of(training.job).get(keys.NUM_PROC_PER_NODE):
        training.findings.refuse("spec.trainer.numProcPerNode", f'must be a number under the mpi policy, not "{word}"')
    usual: int = training.settings.get("numProcPerNode") or 1
    return int(dig(training.job, "spec", "trainer", "numProcPerNode") or (max(gpus, 1) if usual == 1 else usual))


def _waits_for_launcher(roles: Roles) -> bool:
    """Whether the nodes do, directly or not."""
    seen, names = set(), [NODE]
    while names:
        seen.add(name := names.pop())
        names += {dependency.role for dependency in roles[name].after} - seen
    return LAUNCHER in seen
