"""What mpirun needs to start ranks in a gang's pods: a hostfile, and ssh or, on one machine, `trainshed-rsh`."""

import re
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, replace

from trainshed.api import keys
from trainshed.api.kinds import CONFIG_MAP, SECRET
from trainshed.api.objects import Json, dig
from trainshed.jobs.containers import edit_containers, with_default_env, with_env, with_volume
from trainshed.jobs.gang import Dependency, Policy, Role
from trainshed.jobs.roster import Member, Roster

LAUNCHER = "launcher"
ROOT_SSH = "/root/.ssh"
OPEN_MPI_VARIABLES = (
    "OMPI_MCA_orte_default_hostfile",
    "OMPI_MCA_orte_keep_fqdn_hostnames",
    "OMPI_MCA_orte_set_default_slots",
    "OMPI_MCA_plm_rsh_args",
)

_FOLDER = "/etc/mpi"
_HOSTFILE = f"{_FOLDER}/hostfile"
_RSH = "trainshed-rsh"
_WITHOUT_SSH = {
    "OMPI_MCA_plm_rsh_agent": _RSH,
    # Otherwise the workers' daemons would start one another.
    "OMPI_MCA_plm_rsh_no_tree_spawn": "true",
    "PRTE_MCA_plm_ssh_agent": _RSH,
    "PRTE_MCA_plm_ssh_no_tree_spawn": "true",
    "HYDRA_LAUNCHER": "rsh",
    "HYDRA_LAUNCHER_EXEC": _RSH,
    "I_MPI_HYDRA_BOOTSTRAP": "rsh",
    "I_MPI_HYDRA_BOOTSTRAP_EXEC": _RSH,
}
_SSHD = re.compile(r"(^|[\s/;&])sshd($|[\s;&])")


@dataclass(frozen=True, kw_only=True)
class Mpi(Policy):
    host_options: tuple[str, ...] = ("-H", "-host", "--host", "-hosts", "--hosts", _RSH)
    decisive: tuple[str, ...] = (LAUNCHER,)
    worker: str
    containers: Mapping[str, str]
    """For the launcher's role and the workers', the container that takes part."""
    slots: int
    launcher_works: bool
    implementation: str = "OpenMPI"
    ssh_path: str
    config_map: str
    secret: str

    def equip(self, spec: Json, member: Member, roster: Roster) -> Json:
        if member.role.name not in self.containers:
            return spec
        container = [self.containers[member.role.name]]
        if member.role.name == LAUNCHER:
            volume = {"name": "mpi-hostfile", "configMap": {"name": self.config_map, "defaultMode": 0o555}}
            spec = with_default_env(with_volume(spec, volume, _FOLDER, container), self._variables(roster), container)
        if not roster.is_local:
            if member.role.name == LAUNCHER and self.launcher_works:
                # It finds itself in the hostfile at once, before the cluster's DNS has heard of it.
                itself = {"ip": "127.0.0.1", "hostnames": [roster.dns_name(member)]}
                spec = spec | {"hostAliases": [*spec.get("hostAliases", ()), itself]}
            return with_volume(spec, self._key_volume(spec), self.ssh_path, container)
        spec = with_env(spec, {keys.RSH: "true"}, container)
        if member.role.name != LAUNCHER:
            return edit_containers(spec, _without_sshd, container)
        # Open MPI avoids the loopback interface unless told, and fails if told both what to use and what to avoid.
        if "btl_tcp_if_" not in str(spec["containers"]):
            spec = with_env(spec, {"OMPI_MCA_btl_tcp_if_include": "127.0.0.0/8"}, container)
        return with_env(spec, _WITHOUT_SSH, container)

    def companions(self, roster: Roster) -> list[Json]:
        members = [*(roster.of(LAUNCHER) if self.launcher_works else ()), *roster.of(self.worker)]
        hosts = [roster.dns_name(member) for member in members]
        separator = " slots=" if self.implementation == "OpenMPI" else ":"
        files = {
            "hostfile": "".join(f"{host}{separator}{self.slots}\n" for host in hosts),
            "discover_hosts.sh": "#!/bin/sh\n" + "".join(f"echo {host}:{self.slots}\n" for host in hosts),
        }
        config_map = roster.companion(CONFIG_MAP, self.config_map, data=files)
        if roster.is_local:
            return [config_map]
        assert roster.launch.ssh_keys, "an MPI job on Kubernetes needs Launch.ssh_keys"
        pair = roster.launch.ssh_keys()
        data = {"ssh-privatekey": b64encode(pair.private).decode(), "ssh-publickey": b64encode(pair.public).decode()}
        return [
            config_map,
            roster.companion(SECRET, self.secret, type="kubernetes.io/ssh-auth", immutable=True, data=data),
        ]

    def _variables(self, roster: Roster) -> Mapping[str, object]:
        if self.implementation == "Intel":
            return {"I_MPI_HYDRA_HOST_FILE": _HOSTFILE, "I_MPI_PERHOST": self.slots}
        if self.implementation == "MPICH":
            return {"HYDRA_HOST_FILE": _HOSTFILE}
        values = (_HOSTFILE, "true", self.slots, "-o ConnectionAttempts=10")
        variables = dict(zip(OPEN_MPI_VARIABLES, values, strict=True))
        # Open MPI 5 starts its daemons through PRRTE, which does not read the older names.
        variables |= {"PRTE_MCA_prte_default_hostfile": _HOSTFILE, "PRTE_MCA_prte_keep_fqdn_hostnames": "true"}
        if not roster.is_local:
            return variables | {"PRTE_MCA_plm_ssh_args": variables["OMPI_MCA_plm_rsh_args"]}
        del variables["OMPI_MCA_plm_rsh_args"]
        # Shared-memory segments are named after the machine, so the ranks of two pods would overwrite each other's.
        return variables | {"OMPI_MCA_btl": "self,tcp"}

    def _key_volume(self, spec: Json) -> Json:
        # The files belong to root. ssh refuses a key of its user's own that others can read, and any other user
        # can read this one only through the pod's group or as everybody.
        shared = 0o644 if dig(spec, "securityContext", "fsGroup") is None else 0o640
        items = [
            {"key": "ssh-privatekey", "path": "id_rsa", "mode": 0o600 if self.ssh_path == ROOT_SSH else shared},
            {"key": "ssh-publickey", "path": "id_rsa.pub", "mode": 0o644},
            {"key": "ssh-publickey", "path": "authorized_keys", "mode": 0o644},
        ]
        return {"name": "mpi-ssh-auth", "secret": {"secretName": self.secret, "items": items}}


def after_workers(launcher: Role, worker: str) -> Role:
    """Elsewhere a launcher that comes too early restarts alone until it gets through. Here it would fail the gang."""
    if any(dependency.role == worker for dependency in launcher.after):
        return launcher
    return replace(launcher, after=(*launcher.after, Dependency(worker, complete=False)))


def _without_sshd(container: Json) -> Json:
    words = [*(container.get("command") or ()), *(container.get("args") or ())]
    if container.get("command") and not any(map(_SSHD.search, words)):
        return container
    dropped = ("args", "readinessProbe", "livenessProbe", "startupProbe")
    return {key: value for key, value in container.items() if key not in dropped} | {"command": ["sleep", "infinity"]}
