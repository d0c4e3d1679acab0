import pytest

from tests.e2e.test_recovery import shell_job
from trainshed.api.kinds import TRAIN_JOB
from trainshed.api.objects import with_condition
from trainshed.cluster.store import Store
from trainshed.node.machine import Machine
from trainshed.server import backlog
from trainshed.server.desk import Batch, Desk, Refused
from trainshed.server.identity import Identities
from trainshed.server.policy import ServerPolicy
from trainshed.server.registry import Registry
from trainshed.server.seed import seed


def test_jobs_past_the_limit_are_refused_until_others_end_or_go(tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "MOST_UNFINISHED", 3)
    store = Store(tmp_path / "store.db")
    user = Identities(store, system=False, admin_group=None).owner
    seed(store, Machine.measure(tmp_path, declared_gpus=8, declared_cpus=8), user.name)
    desk = Desk(store, Registry(store, ServerPolicy(store)), admission=None)

    def batch(*names):
        return Batch([shell_job(name, "true") for name in names])

    def refuses(*names):
        with pytest.raises(Refused, match="at most 3 unfinished jobs; wait for some to end"):
            desk.apply(user, batch(*names))

    refuses("a", "b", "c", "d")
    assert store.all(TRAIN_JOB) == []
    desk.apply(user, batch("a", "b", "c"))
    refuses("d")
    assert desk.apply(user, batch("a"))[0]["action"] == "unchanged"

    store.replace_status(TRAIN_JOB, with_condition(store.get(TRAIN_JOB, "a", "default"), "Complete", True, "", "", 0))
    desk.apply(user, batch("d"))
    desk.delete(user, batch("a"))
    refuses("e")
    desk.delete(user, batch("b"))
    desk.apply(user, batch("e"))
