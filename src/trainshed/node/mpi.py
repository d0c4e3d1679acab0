"""What a container that takes part in an MPI job gets on this machine, in place of its image's sshd and user."""

import os
import shlex
from pathlib import Path

from trainshed.api import keys
from trainshed.api.objects import Json, labels_of
from trainshed.node.folders import Folders
from trainshed.node.plan import Entry, File, Folder, Mount, bare_program

HOME = Path("/home/mpiuser")
"""Where Kubeflow's SDK writes the function that every rank runs."""
SESSION = Path("/run/trainshed-mpi")
"""Open MPI names its files after the machine, and takes each pod for a machine of its own."""


def takes_part(container: Json) -> bool:
    return any(variable["name"] == keys.RSH for variable in container.get("env") or ())


def programs(folders: Folders, pod: Json) -> Path:
    return folders.scratch(pod) / "bin"


def entries(folders: Folders, pod: Json) -> dict[Path, Entry]:
    command = [*bare_program("rsh"), str(folders.host(pod, "")), labels_of(pod)[keys.JOB_NAME]]
    return {
        programs(folders, pod) / "trainshed-rsh": File(
            os.fsencode(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'), 0o755
        ),
        folders.scratch(pod) / HOME.name: Folder(),
    }


def mounts(folders: Folders, pod: Json, declared: list[Mount], home: Path) -> list[Mount]:
    # A volume at or above that folder is meant to be seen there, and so is the real home of a user of that name.
    taken = home == HOME or any(HOME.is_relative_to(mount.target) for mount in declared)
    return [Mount(None, SESSION), *([] if taken else [Mount(folders.scratch(pod) / HOME.name, HOME)])]


def variables() -> dict[str, str]:
    """Defaults, which the job and its submitter may override."""
    places = ("OMPI_MCA_orte_tmpdir_base", "OMPI_MCA_btl_vader_backing_directory", "OMPI_MCA_btl_sm_backing_directory")
    settings = dict.fromkeys((*places, "PRTE_MCA_prte_tmpdir_base"), str(SESSION))
    # Every pod would pin its first rank to the machine's first core.
    settings |= {"OMPI_MCA_hwloc_base_binding_policy": "none", "PRTE_MCA_hwloc_default_binding_policy": "none"}
    # The manifest's runAsUser is what keeps mpirun from being root elsewhere, and it has no effect here.
    return settings | {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
