"""PyTorch: the options that torchrun reads from `PET_*`, and the variables of `env://` for a script run without it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from posixpath import basename

from trainshed.api import keys
from trainshed.api.objects import Json, annotations_of, dig
from trainshed.jobs.containers import gpus_of, requests_of, with_default_env, with_env
from trainshed.jobs.gang import Policy
from trainshed.jobs.policies.training import NODE, PORT, Roles, Training, with_declared_port
from trainshed.jobs.roster import Member, Roster

_RESERVED = ("PET_NNODES", "PET_NPROC_PER_NODE", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT")


@dataclass(frozen=True, kw_only=True)
class Torch(Policy):
    trainer: str
    processes: str
    uses_torchrun: bool
    containers: Mapping[str, list[str]]
    """By role, the containers that get torchrun's variables."""

    def equip(self, spec: Json, member: Member, roster: Roster) -> Json:
        nodes = roster.of(self.trainer)
        host, port = roster.host(nodes[0]), roster.port(nodes[0])
        values = (len(nodes), self.processes, member.number, host, port)
        spec = with_env(spec, dict(zip(_RESERVED, values, strict=True)), self.containers.get(member.role.name, ()))
        if member.role.name != self.trainer:
            return spec
        if not self.uses_torchrun:
            alone = {"RANK": member.number, "WORLD_SIZE": len(nodes), "LOCAL_RANK": 0}
            spec = with_default_env(spec, alone | {"MASTER_ADDR": host, "MASTER_PORT": port}, [NODE])
        return with_declared_port(spec, member, roster)


def read(training: Training) -> tuple[Policy, Roles]:
    training.reserve("torch", _RESERVED)
    if dig(training.job, "spec", "trainer", "command") == ["tune", "run"]:
        training.findings.refuse(
            "spec.trainer.command",
            "TorchTune's command rewriting is not supported; write the whole command, with its recipe and --config",
        )
    if training.settings.get("elasticPolicy"):
        message = "the runtime's torch.elasticPolicy has no effect, as under Trainer; the job runs on numNodes"
        training.findings.note("spec.runtimeRef", message)
    containers = {training.trainer: [NODE]}
    for target in dig(training.settings, "envInjection", "targets", default=()):
        containers.setdefault(target["jobName"], []).extend(target.get("containerNames") or ())
    policy = Torch(
        ports={training.trainer: PORT},
        trainer=training.trainer,
        processes=_processes(training),
        uses_torchrun=basename((training.container.get("command") or [""])[0]) == "torchrun",
        containers=containers,
    )
    return policy, training.roles


def _processes(training: Training) -> str:
    wanted = str(
        dig(training.job, "spec", "trainer", "numProcPerNode")
        or annotations_of(training.job).get(keys.NUM_PROC_PER_NODE)
        or training.settings.get("numProcPerNode")
        or "auto"
    )
    gpus = gpus_of(training.container)
    if wanted == "cpu" or (wanted == "auto" and not gpus):
        return str(max(1, math.ceil(requests_of(training.container).get("cpu", 0) / 1000)))
    if wanted == "gpu":
        if not gpus:
            training.findings.refuse("spec.trainer.numProcPerNode", "is gpu, but the job asks for none; request GPUs")
        return str(gpus)
    if wanted != "auto":
        training.findings.whole_number(
            "spec.trainer.numProcPerNode", wanted, least=1, subject="unless auto, cpu or gpu, "
        )
    return wanted
