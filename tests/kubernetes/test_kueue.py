"""Decisions recorded from real Kueue, replayed against the operator in its pod."""

import json
import subprocess
import sys

import pytest

from tests.conformance.test_kueue import FAIR_SHARING, KUEUE
from tests.kubernetes.lab import operator_pods


@pytest.mark.parametrize("fair_sharing", [False, True], ids=["classic", "fair-sharing"])
def test_every_recorded_case_is_decided_as_kueue_decided_it(cluster, fair_sharing):
    cases = [json.loads(line) for line in (KUEUE / "cases.jsonl").read_text().splitlines()]
    command = [sys.executable, KUEUE / "replay.py", KUEUE / "cases.jsonl", "--kubeconfig", cluster.kubeconfig]
    command += ["--jobs", "24", "--timeout", "60", *(["--fair-sharing"] if fair_sharing else [])]

    with operator_pods(cluster, configuration=FAIR_SHARING if fair_sharing else None):
        replay = subprocess.run(command, capture_output=True, text=True)

    expected = sum(case["fairSharing"] == fair_sharing for case in cases)
    assert replay.stdout.endswith(f"\n{expected} passed, 0 failed\n"), replay.stdout + replay.stderr
