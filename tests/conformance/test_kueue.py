"""Decisions recorded from real Kueue, replayed over the REST API of the embedded server."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

KUEUE = Path(__file__).parent / "kueue"
FAIR_SHARING = """\
apiVersion: config.kueue.x-k8s.io/v1beta2
kind: Configuration
fairSharing:
  preemptionStrategies: [LessThanOrEqualToFinalShare, LessThanInitialShare]
"""


@pytest.mark.parametrize("fair_sharing", [False, True], ids=["classic", "fair-sharing"])
def test_every_recorded_case_is_decided_as_kueue_decided_it(unstarted, tmp_path, fair_sharing):
    configuration = tmp_path / "kueue.yaml"
    configuration.write_text(FAIR_SHARING)
    shed = unstarted.serve(*(["--config", configuration] if fair_sharing else []))
    cases = [json.loads(line) for line in (KUEUE / "cases.jsonl").read_text().splitlines()]

    command = [sys.executable, KUEUE / "replay.py", KUEUE / "cases.jsonl", "--kubeconfig", shed.kubeconfig()]
    command += ["--jobs", "40", *(["--fair-sharing"] if fair_sharing else [])]
    replay = subprocess.run(command, capture_output=True, text=True)

    expected = sum(case["fairSharing"] == fair_sharing for case in cases)
    assert replay.stdout.endswith(f"\n{expected} passed, 0 failed\n"), replay.stdout + replay.stderr
