"""Gangs that Kubernetes cannot start."""

import pytest

from trainshed.api.record import Attempt, Ending, Outcome, Record
from trainshed.controllers import stalls


@pytest.mark.parametrize(("withdrawals", "seconds"), [(0, 0), (1, 5), (3, 20), (8, 600), (49, 600)])
def test_k5_retries_back_off_up_to_ten_minutes(withdrawals, seconds):
    ending = Ending(Outcome.WITHDRAWN, 1, reason=stalls.STALLED)
    attempts = tuple(Attempt(number, "", 0, ending=ending, ended=1) for number in range(withdrawals))

    assert stalls.backoff(Record(attempts=attempts)) == seconds
