"""MPIJob, of Training Operator (v1) and of MPI Operator (v2beta1)."""

from dataclasses import replace

from trainshed.api import keys
from trainshed.api.objects import Json, annotations_of, name_of
from trainshed.jobs.containers import gpus_of, named, with_container
from trainshed.jobs.findings import Findings
from trainshed.jobs.gang import Gang, Goal, Role
from trainshed.jobs.legacy.replicas import Layout, Replicas
from trainshed.jobs.mpirun import LAUNCHER, ROOT_SSH, Mpi, after_workers
from trainshed.jobs.roster import job_namespace

_WORKER = "worker"
_V1 = Layout(field="mpiReplicaSpecs", roles=("Launcher", "Worker"), single=("Launcher",), empty=("Worker",))
_V2 = replace(_V1, restarting=("Launcher",))


def read(job: Json, findings: Findings) -> Gang:
    spec, name = job["spec"], name_of(job)
    is_v2 = annotations_of(job).get(keys.MPI_VERSION) == "v2beta1"
    replicas = Replicas(job, _V2 if is_v2 else _V1, findings)
    roles = replicas.roles
    launcher = roles[replicas.require("Launcher")]
    containers = {role.name: _main_container(role, spec, findings) for role in roles.values()}
    if _WORKER in roles:
        roles[LAUNCHER] = after_workers(launcher, _WORKER)
        roles[_WORKER] = with_container(roles[_WORKER], containers[_WORKER]["name"], _serving_ssh)

    operator = replicas.operator()
    if is_v2:
        launcher_works = bool(spec.get("runLauncherAsWorker"))
        domain = f".{name}.{job_namespace(job)}.svc"
        operator = replace(operator, controller="mpi-operator", subdomain=name, domain=domain)
    else:
        launcher_works = gpus_of(containers[LAUNCHER]) > 0
        message = "on Kubernetes the launcher reaches the workers by ssh, not kubectl exec, so they have to run sshd"
        findings.note(replicas.field, message)
    policy = Mpi(
        worker=_WORKER,
        containers={role: container["name"] for role, container in containers.items()},
        slots=spec.get("slotsPerWorker") or 1,
        # A hostfile without hosts is an error to mpirun.
        launcher_works=launcher_works or _WORKER not in roles,
        implementation=spec.get("mpiImplementation") or "OpenMPI",
        ssh_path=spec.get("sshAuthMountPath") or ROOT_SSH,
        config_map=f"{name}-config",
        secret=f"{name}-ssh",
    )
    return replicas.gang(policy, Goal(policy.decisive), operator)


def _main_container(role: Role, spec: Json, findings: Findings) -> Json:
    containers: list[Json] = role.template["spec"]["containers"]
    # It names the container that the launcher enters, so it says nothing of the launcher's own.
    wanted = spec.get("mainContainer") if role.name == _WORKER else None
    found = named(containers, wanted) if wanted else containers[0]
    if found is None:
        findings.refuse("spec.mainContainer", f'the workers have no container "{wanted}"')
        raise findings.invalid()
    return found


def _serving_ssh(container: Json) -> Json:
    has_program = container.get("command") or container.get("args")
    return container if has_program else container | {"command": ["/usr/sbin/sshd", "-De"]}
