import os
from base64 import b64encode
from pathlib import Path

import pytest

from tests.node.pods import container, document, job, mount, replicated, runtime, served, train_job
from tests.shed import eventually

SETTINGS = document("ConfigMap", "settings", data={"rate": "0.1\n", "run.sh": "#!/bin/sh\necho ran\n"})
KEY = document("Secret", "key", data={"token": b64encode(b"hush\n").decode()})


def claim(name):
    return document("PersistentVolumeClaim", name, spec={"accessModes": ["ReadWriteMany"]})


def on_claim(name, claim_name, script):
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": claim_name}}]
    return job(name, container(script, volumeMounts=[mount("data", "/lab-data")]), volumes=volumes)


def test_volumes_appear_at_their_paths_and_the_machine_is_left_as_it_was(anyones_api, tmp_path):
    (tmp_path / "host").mkdir()
    (tmp_path / "host/given").write_text("from the host\n")
    labels = {"path": "labels", "fieldRef": {"fieldPath": "metadata.labels"}}
    sources = [{"secret": {"name": "key"}}, {"downwardAPI": {"items": [labels]}}]
    items = [{"key": "run.sh", "path": "bin/run", "mode": 0o755}]
    volumes = [
        {"name": "scratch", "emptyDir": {}},
        {"name": "settings", "configMap": {"name": "settings"}},
        {"name": "tools", "configMap": {"name": "settings", "items": items}},
        {"name": "key", "secret": {"secretName": "key", "defaultMode": 0o400}},
        {"name": "maybe", "configMap": {"name": "absent", "optional": True}},
        {"name": "all", "projected": {"sources": sources}},
        {"name": "host", "hostPath": {"path": str(tmp_path / "host")}},
    ]
    mounts = [
        mount("tools", "/lab/tools"),
        mount("scratch", "/lab"),
        mount("scratch", "/lab-part", subPath="part"),
        mount("settings", "/etc/lab-rate", subPath="rate"),
        mount("key", tmp_path / "deep/key"),
        mount("maybe", "/etc/lab/maybe"),
        mount("all", "/etc/lab/all"),
        mount("host", "/lab-in", readOnly=True),
        mount("host", "/lab-out"),
    ]
    prepare = container(
        "echo prepared >/work-in/note", "prepare", volumeMounts=[mount("scratch", "/work-in", subPath="part")]
    )
    script = f"""
        cat /lab/part/note /lab-part/note /etc/lab-rate /lab-in/given {tmp_path}/host/given /etc/lab/all/token
        /lab/tools/bin/run
        ls /lab/tools /etc/lab/maybe | grep -c bin
        stat -c %a {tmp_path}/deep/key/token /etc/lab-rate
        grep job-name= /etc/lab/all/labels | grep trainshed
        for folder in /lab-in /lab/tools /lab-out; do touch $folder/new 2>/dev/null && echo wrote $folder; done
    """
    main = container(script, volumeMounts=mounts)

    lines = anyones_api.run(SETTINGS, KEY, job("all", main, initContainers=[prepare], volumes=volumes))

    assert lines == [
        *("prepared", "prepared", "0.1", "from the host", "from the host", "hush", "ran", "1", "400", "644"),
        'trainshed.dev/job-name="all"',
        "wrote /lab-out",
    ]
    assert sorted(os.listdir(tmp_path / "host")) == ["given", "new"]
    assert [str(m["mountPath"]) for m in mounts if os.path.exists(m["mountPath"])] == []
    assert os.listdir(tmp_path) == ["host"]
    assert str(anyones_api.shed.home) not in Path(f"/proc/{anyones_api.shed.server.pid}/mountinfo").read_text()
    eventually(lambda: not list(anyones_api.shed.home.glob("pods/*/scratch")), "the volumes to go")


def test_a_volume_over_the_servers_home_hides_nothing_that_the_pod_needs(anyones_api):
    above = anyones_api.shed.home.parent
    main = container(f'ls {above}; touch here "$TRAINSHED_CHECKPOINT_DIR/saved"', volumeMounts=[mount("tmp", above)])

    assert anyones_api.run(job("over", main, volumes=[{"name": "tmp", "emptyDir": {}}])) == ["home"]
    assert list(anyones_api.shed.home.glob("checkpoints/default/over-*/saved"))


def test_a_claim_is_shared_and_its_folder_goes_with_it_once_no_pod_uses_it(api):
    api.run(claim("shared"), on_claim("writer", "shared", "echo kept >/lab-data/file"))
    go = api.shed.folder / "go"
    api.create(on_claim("reader", "shared", f"until [ -e {go} ]; do sleep 0.05; done; cat /lab-data/file"))
    api.shed.until("reader", "Running")

    api.delete(claim("shared"))
    assert api.run(claim("shared"), on_claim("namesake", "shared", "ls /lab-data")) == []
    go.touch()

    assert api.ended("reader") == ["kept"]
    eventually(lambda: not list(api.shed.home.glob("claims/*/file")), "the folder to go")


def test_a_claim_that_is_to_be_retained_outlives_its_job(api):
    node = container("true", "node", volumeMounts=[mount("kept", "/lab-kept"), mount("gone", "/lab-gone")])
    policies = [
        {
            "templates": [{"metadata": {"name": name}, "spec": claim(name)["spec"]}],
            "retentionPolicy": {"whenDeleted": when},
        }
        for name, when in (("kept", "Retain"), ("gone", "Delete"))
    ]
    keeper = train_job("keeper", "keeping")
    api.run(runtime("keeping", replicated("node", node, step="trainer"), volumeClaimPolicies=policies), keeper)

    api.delete(keeper)

    eventually(lambda: api.get(claim("gone-keeper")) is None)
    assert api.get(claim("kept-keeper"))


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("map", {"configMap": {"name": "lost"}}, 'ConfigMap "lost" does not exist'),
        ("secret", {"secret": {"secretName": "lost"}}, 'Secret "lost" does not exist'),
        ("claim", {"persistentVolumeClaim": {"claimName": "lost"}}, 'PersistentVolumeClaim "lost" does not exist'),
        ("path", {"hostPath": {"path": "/lab-lost"}}, "hostPath /lab-lost does not exist"),
        ("type", {"hostPath": {"path": "/etc", "type": "File"}}, "hostPath /etc is not of type File"),
    ],
)
def test_a_pod_whose_volume_is_missing_fails_and_names_it(api, name, source, message):
    main = container("true", volumeMounts=[mount("v", "/lab")])

    assert message in api.failure(job(f"no-{name}", main, volumes=[{"name": "v", **source}]))


def test_no_mount_point_is_made_inside_a_host_path(api, tmp_path):
    volumes = [{"name": "host", "hostPath": {"path": str(tmp_path)}}, {"name": "inner", "emptyDir": {}}]
    main = container("true", volumeMounts=[mount("host", "/lab"), mount("inner", "/lab/inner")])

    assert "/lab/inner is not in the hostPath volume" in api.failure(job("nested", main, volumes=volumes))
    assert os.listdir(tmp_path) == []


def test_working_folders(api, tmp_path):
    containers = [
        container("pwd", "in-image", workingDir="/opt/only-in-the-image"),
        container("pwd", "on-host", workingDir=str(tmp_path)),
        container("pwd", "in-volume", workingDir="/lab/run", volumeMounts=[mount("v", "/lab")]),
    ]

    private, *others = api.run(job("folders", *containers, volumes=[{"name": "v", "emptyDir": {}}]))

    assert Path(private).is_relative_to(api.shed.home)
    assert others == [str(tmp_path), "/lab/run"]
    assert not os.path.exists("/opt/only-in-the-image")


def test_without_namespaces_a_job_that_needs_mounts_is_refused_with_the_fix(tmp_path):
    # The limit belongs to the new user namespace, and so binds this server alone.
    limited = 'echo 0 >/proc/sys/user/max_user_namespaces && exec setpriv --bounding-set=-all "$@"'
    volumes = [{"name": "v", "emptyDir": {"medium": "Memory"}}]
    with served(tmp_path, "unshare", "--map-root-user", "sh", "-c", limited, "sh") as api:
        mounted = api.refusal(job("a", container("true", volumeMounts=[mount("v", "/lab")]), volumes=volumes))
        mpi = api.refusal(train_job("b", "mpi-distributed", command=["mpirun", "true"]))
        lines = api.run(job("c", container("echo ran", volumeMounts=[mount("v", "/dev/shm")]), volumes=volumes))

    assert "user.max_user_namespaces" in mounted["spec.template.spec.containers[main].volumeMounts"]
    assert "MPI" in mpi["replicatedJobs[launcher].template.spec.template.spec.containers[node].volumeMounts"]
    assert lines == ["ran"]
