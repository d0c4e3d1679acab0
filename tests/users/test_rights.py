"""A job can do what its submitter can, and no more."""

import os

import pytest

from tests.node.pods import container, document, job, mount, mpi_job
from tests.shed import eventually
from tests.users.box import GROUPS, SERVERS_SECRET, UIDS


@pytest.fixture(scope="module")
def roots(box):
    """A folder that root alone can enter."""
    folder = box.top / "roots"
    (folder / "inner").mkdir(parents=True)
    (folder / "inner" / "file").write_text("root's own\n")
    folder.chmod(0o700)
    return folder


def with_host_path(name, script, path, kind="", **mounting):
    volume = {"name": "host", "hostPath": {"path": str(path), "type": kind}}
    return job(name, container(script, volumeMounts=[mount("host", "/lab", **mounting)]), volumes=[volume])


def test_m2_a_job_runs_as_its_submitter_with_nothing_of_the_servers(box):
    script = "id -u > /dev/stdout; id -G; echo $HOME; pwd; grep CapEff /proc/self/status; ls /proc/$$/fd | xargs; env"

    uid, groups, home, folder, capabilities, descriptors, *variables = box.ada(
        "run", "--", "sh", "-c", script
    ).stdout.splitlines()

    assert (int(uid), set(map(int, groups.split()))) == (UIDS["ada"], {UIDS["ada"], GROUPS["vision"][0]})
    assert (home, folder) == (str(box.ada.folder.parent), str(box.ada.folder))
    assert int(capabilities.split()[1], 16) == 0
    assert all(int(descriptor) <= 4 for descriptor in descriptors.split())  # With the ends of the shell's pipe.
    assert SERVERS_SECRET not in str(variables)


def test_m2_security_context_and_volumes_give_nothing(box):
    script = "id -u; echo $USER $HOME; grep -E 'CapPrm|NoNewPrivs' /proc/self/status; touch /scratch/file"
    wishes = {"securityContext": {"runAsUser": 0, "privileged": True}, "volumeMounts": [mount("v", "/scratch")]}

    lines = box.api("bob").run(job("wishful", container(script, **wishes), volumes=[{"name": "v", "emptyDir": {}}]))

    assert lines == [str(UIDS["bob"]), f"bob {box.bob.folder.parent}", "CapPrm:\t0000000000000000", "NoNewPrivs:\t1"]


def test_m2_the_servers_files_are_out_of_a_jobs_reach(box):
    script = """
        echo started; until [ -e ../main.log ]; do sleep 0.05; done
        test -O . -a -O $TRAINSHED_CHECKPOINT_DIR -a -r $TRAINSHED_CONTROL_DIR/token
        for path in .. ../report.json ../socket ../main.log ../supervisor.err ../../.. ../../../store.db \\
                ../../../tls.pem $TRAINSHED_CONTROL_DIR $TRAINSHED_CHECKPOINT_DIR/..; do
            test -e $path
            if [ -r $path -o -w $path ]; then echo reaches $path; fi
        done
        echo saved > $TRAINSHED_CHECKPOINT_DIR/model
        echo $PWD $TRAINSHED_CHECKPOINT_DIR $TRAINSHED_CONTROL_DIR/token
    """

    _, own = box.api("ada").run(job("prying", container(script)))

    assert box.shell("bob", f"for path in {own}; do test -r $path && echo $path; done").stdout == ""


def test_m2_paths_are_followed_with_the_submitters_rights(box, roots):
    bob = box.api("bob")
    (box.bob.folder / "link").symlink_to(roots / "inner")

    assert "Permission denied" in bob.failure(with_host_path("peek", "cat /lab/file", roots / "inner"))
    assert "Permission denied" in bob.failure(with_host_path("via", "cat /lab/file", box.bob.folder, subPath="link"))
    assert "Permission denied" in bob.failure(with_host_path("plant", "true", box.top / "planted", "FileOrCreate"))
    assert not (box.top / "planted").exists()
    assert bob.run(job("inside", container("pwd", workingDir=str(roots / "inner")))) != [str(roots / "inner")]

    bob.run(with_host_path("results", "touch /lab/file", box.bob.folder / "results", "DirectoryOrCreate"))
    assert {path.stat().st_uid for path in box.bob.folder.glob("results/**/")} == {UIDS["bob"]}


def test_m2_the_python_on_a_jobs_path_is_never_run_by_the_server(box):
    python = box.bob.folder / "python3"
    python.write_text(f"#!/bin/sh\nid -u >> {box.bob.folder}/ran-as\n")
    python.chmod(0o755)
    path = [{"name": "PATH", "value": f"{box.bob.folder}:/usr/bin:/bin"}]

    box.api("bob").run(job("own-python", container("true", env=path)))

    assert box.bob.read("ran-as") == str(UIDS["bob"])


def test_probes_and_rsh_run_as_the_submitter(box):
    probe = {"exec": {"command": ["sh", "-c", f"id -u > {box.ada.folder}/probed"]}}
    worker = container("sleep 600", readinessProbe=probe)
    launcher = container("trainshed-rsh $(cut -d' ' -f1 /etc/mpi/hostfile) id -u")

    assert box.api("ada").run(mpi_job("ring", launcher, worker)) == [str(UIDS["ada"])]
    assert box.ada.read("probed") == str(UIDS["ada"])


def test_a_claim_is_its_owners_alone(box):
    claim = document(
        "PersistentVolumeClaim",
        "adas-data",
        spec={"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
    )
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "adas-data"}}]
    writer = container("touch /data/file", volumeMounts=[mount("data", "/data")])

    box.api("ada").run(claim, job("writer", writer, volumes=volumes))

    assert "a job may use only its owner" in box.api("bob").failure(job("intruder", writer, volumes=volumes))


def test_m2_removing_a_jobs_folders_follows_none_of_its_links(box, roots):
    deep = "python -c \"import os\nfor _ in range(1500): os.mkdir('d'); os.chdir('d')\""
    linker = job("linker", container(f"ln -s {roots} link; ln -s {roots} $TRAINSHED_CHECKPOINT_DIR/link; {deep}; pwd"))
    (work,) = box.api("bob").run(linker)

    box.api("bob").delete(linker)
    eventually(lambda: not os.path.exists(work), "the folder to go")
    (kept,) = [row["name"] for row in box.bob.json("checkpoints") if "linker" in row["name"]]
    assert "you have no checkpoint folder" in box.olga("checkpoints", "delete", kept, code=1).stderr
    box.bob("checkpoints", "delete", kept)

    assert not (box.root.home / "checkpoints" / kept).exists()
    assert (roots / "inner" / "file").read_text() == "root's own\n"
