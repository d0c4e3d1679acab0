"""A pool that grows and shrinks on real kubelets, with the operator under its shipped RBAC.

A launch gives a spare kubelet's node the pool's labels. The operator deletes the nodes of the machines that it ends,
so this takes a cluster of its own.
"""

import json

import pytest

from tests.kubernetes.lab import HOME, Lab, document, eventually, install_for_outside, operator_process
from tests.kubernetes.testcluster import started
from trainshed.api import keys
from trainshed.api.record import Outcome

PROGRAM = """#!/bin/sh
set -e
cd "$(dirname "$0")"
case $1 in
launch)
  for spare in node-1 node-2 node-3; do mkdir "$spare.taken" 2> /dev/null && break; done
  printf '{"name": "%s", "cluster": "%s", "pool": "%s"}' "$2" "$TRAINSHED_CLUSTER" "$TRAINSHED_POOL" > "$2.json"
  NODE=$spare sh -s;;
list) echo "[$(for each in *.json; do [ ! -e "$each" ] || { cat "$each"; echo; }; done | paste -sd,)]";;
end) rm "$2.json";;
esac
"""


@pytest.fixture
def own_cluster(tmp_path):
    with started(tmp_path / "cluster", "--nodes", "3", "--gpus", "4") as cluster:
        yield cluster


def test_a_pool_goes_from_no_machines_to_a_gang_that_survives_a_reclaim_and_back(own_cluster, tmp_path):
    cluster, programs = own_cluster, tmp_path / "programs"
    programs.mkdir()
    (programs / "site").write_text(PROGRAM)
    (programs / "site").chmod(0o755)
    kubeconfig, log = install_for_outside(cluster), tmp_path / "operator.log"
    kubectl = f"{cluster.folder}/kubectl --kubeconfig {cluster.kubeconfig}"
    join = f"{kubectl} label node $NODE $(echo $TRAINSHED_NODE_LABELS | tr , ' ')"
    cluster.kubectl("create", "secret", "generic", "join", *HOME, f"--from-literal=script={join}")
    provisioner = {
        "type": "command",
        "maxInstances": 3,
        "idleTimeout": "5s",
        "nodeShape": {"resources": {keys.GPU: 4, "cpu": 1, "memory": "1Gi"}},
        "startupScript": {"name": "join", "key": "script"},
        "command": {verb: ["site", verb] for verb in ("launch", "list", "end")},
    }

    def counts():
        return cluster.get("resourcepool", "spot")["status"]["provisioner"].get("counts", {})

    with operator_process(kubeconfig, log, "--pool-programs", programs):
        lab = Lab(cluster)
        lab.apply(document("trainshed.dev/v1alpha1", "ResourcePool", "spot", provisioner=provisioner))
        lab.said("resourcepool/spot", "trainshed manifests --elastic-pools")
        install_for_outside(cluster, "--elastic-pools")
        lab.said("resourcepool/spot", "launched as needed")
        eventually(lambda: lab.get("localqueues")["items"])
        assert counts() == {}

        lab.submit("gang", nodes=2, queue="spot")
        lab.until("gang", "Running")
        assert lab.nodes("gang") == ["node-1", "node-2"]
        eventually(lambda: counts() == {"Busy": 2}, counts)

        taken = programs / f"{cluster.get('node', 'node-2')['metadata']['labels'][keys.MACHINE]}.json"
        taken.write_text(json.dumps(json.loads(taken.read_text()) | {"state": "reclaimed"}))
        record = lab.until("gang", "Running", attempts=2)
        assert (record.attempts[0].ending.outcome, record.retries_spent) == (Outcome.PREEMPTED, 0)
        assert len(lab.nodes("gang", attempt=1)) == 2 and "node-2" not in lab.nodes("gang", attempt=1)

        lab.kubectl("delete", "trainjob", "gang")
        eventually(lambda: counts() == {}, counts)
        assert ([*programs.glob("*.json")], cluster.get("nodes")["items"]) == ([], [])
        lab.event("spot", "has ended")
        cluster.kubectl("delete", "resourcepool", "spot")
    assert "forbidden" not in log.read_text()
