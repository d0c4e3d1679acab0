"""The operator as a pod under the shipped RBAC, over a connection on which things go wrong."""

from collections import Counter

import pytest

from tests.kubernetes.lab import eventually, operator_pods
from tests.kubernetes.proxy import proxied
from trainshed.api import keys
from trainshed.api.record import Outcome


@pytest.fixture(scope="module")
def proxy(cluster, tmp_path_factory):
    with (
        proxied(cluster, tmp_path_factory.mktemp("proxy"), for_pods=True) as proxy,
        operator_pods(cluster, proxy=proxy),
    ):
        yield proxy


@pytest.mark.parametrize("ending", ["expires", "hangs"])
def test_k1_a_pod_deleted_while_the_watch_was_deaf_is_missed(proxy, lab, ending):
    lab.submit("gap", nodes=2)
    lab.until("gap", "Running")
    proxy.deaf = ["pods"]
    lab.kubectl("delete", "pod", "-l", f"{keys.RANK}=1")

    if ending == "expires":
        assert lab.record("gap").state == "Running"
    else:
        eventually(lambda: lab.record("gap").state != "Running", "the operator to give the watch up by itself")
    proxy.expire_watches()

    assert lab.until("gap", "Failed").result.message == "rank 1 was deleted"


def test_k3_with_writes_throttled_and_their_replies_lost_each_rank_has_one_pod(proxy, lab):
    tries = Counter()

    def trouble(method, path):
        if method != "GET" and lab.namespace in path:
            tries[method, path] += 1
            return {1: "throttle", 2: "lose"}.get(tries[method, path] % 3)
        return None

    proxy.trouble = trouble
    lab.submit("low", "[ $TRAINSHED_ATTEMPT = 1 ] || sleep 600", nodes=4, gpus=2, priority="low")
    lab.until("low", "Running")

    lab.submit("high", "true", nodes=2, priority="high")

    assert [a.ending.outcome for a in lab.until("low", "Succeeded").attempts] == [Outcome.PREEMPTED, Outcome.SUCCEEDED]
    assert len(lab.until("high", "Succeeded").attempts) == 1
    assert (len(lab.pods("low")), len(lab.pods("high")), len(lab.get("workloads")["items"])) == (8, 2, 2)
    assert tries["POST", f"/api/v1/namespaces/{lab.namespace}/pods"] > 20
