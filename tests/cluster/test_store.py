import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing, suppress

import pytest

from trainshed.api.errors import AlreadyExists, Conflict, Expired, NotFound, StorageFailed
from trainshed.api.kinds import CONFIG_MAP, NAMESPACE, POD, WORKLOAD
from trainshed.api.objects import is_deleting, name_of, reference_to, uid_of, with_metadata, with_status
from trainshed.cluster.database import UnusableStore
from trainshed.cluster.store import HISTORY, Store, version_of


def document(name, *owners, namespace="lab", finalizers=None, **fields):
    metadata = {"name": name, "namespace": namespace, "ownerReferences": [reference_to(owner) for owner in owners]}
    return {"metadata": metadata | ({"finalizers": finalizers} if finalizers else {}), **fields}


@asynccontextmanager
async def running(path):
    with closing(Store(path)) as store:
        writer = asyncio.create_task(store.run())
        yield store
        with suppress(StorageFailed):
            await store.durable()
        writer.cancel()
        await asyncio.gather(writer, return_exceptions=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


@pytest.fixture
async def store(path):
    async with running(path) as store:
        yield store


def names(store, kind):
    return [name_of(obj) for obj in store.all(kind)]


async def test_what_is_durable_is_there_after_a_restart_and_versions_go_on(path):
    async with running(path) as store:
        kept = store.insert(WORKLOAD, document("kept"))
        owned = store.insert(CONFIG_MAP, document("owned", kept))
        store.remove(WORKLOAD, store.insert(WORKLOAD, document("gone")))
        last = store.version

    async with running(path) as store:
        assert store.all(WORKLOAD) == [kept]
        assert store.owned_by(uid_of(kept), CONFIG_MAP) == [owned]
        assert version_of(store.insert(WORKLOAD, document("next"))) == last + 1


async def test_controllers_hear_at_once_and_the_outside_only_after_the_commit(store):
    heard, committed = [], []
    store.subscribe(WORKLOAD, heard.append)
    store.commit_listeners.append(committed.append)

    store.insert(WORKLOAD, document("a"))
    store.insert(WORKLOAD, document("b"))
    assert (len(heard), committed, store.changes_since(0)) == (2, [], [])

    await store.durable()
    assert committed == [heard]
    assert store.changes_since(1) == heard[1:]


async def test_a_write_needs_the_latest_version_of_that_very_object(store):
    first = store.insert(WORKLOAD, document("a"))
    with pytest.raises(AlreadyExists):
        store.insert(WORKLOAD, document("a"))
    store.replace(WORKLOAD, first | {"spec": {"priority": 1}})
    with pytest.raises(Conflict):
        store.replace_status(WORKLOAD, with_status(first, ready=True))

    store.remove(WORKLOAD, first)
    with pytest.raises(NotFound):
        store.replace(WORKLOAD, first)

    namesake = store.insert(WORKLOAD, document("a"))
    store.remove(WORKLOAD, first)
    assert store.all(WORKLOAD) == [namesake]


async def test_spec_and_status_are_written_apart_and_only_the_spec_makes_a_generation(store):
    obj = store.insert(WORKLOAD, document("a", spec={"priority": 1}))
    obj = store.replace_status(WORKLOAD, obj | {"spec": {"priority": 9}, "status": {"ready": True}})
    obj = store.replace(WORKLOAD, with_metadata(obj, labels={"team": "vision"}) | {"status": {}})
    assert (obj["spec"], obj["status"], obj["metadata"]["generation"]) == ({"priority": 1}, {"ready": True}, 1)
    assert store.replace(WORKLOAD, obj) is store.replace_status(WORKLOAD, obj) is obj
    assert store.replace(WORKLOAD, obj | {"spec": {"priority": 2}})["metadata"]["generation"] == 2


async def test_modify_edits_the_latest_version(store):
    stale = store.insert(WORKLOAD, document("a"))
    store.replace_status(WORKLOAD, with_status(stale, first=1))
    edited = await store.modify(WORKLOAD, stale, lambda obj: with_status(obj, second=2), status=True)
    assert edited["status"] == {"first": 1, "second": 2}


async def test_a_finalizer_keeps_an_object_and_what_it_owns(store):
    owner = store.insert(WORKLOAD, document("owner", finalizers=["example.com/wait"]))
    store.insert(CONFIG_MAP, document("owned", owner))

    store.remove(WORKLOAD, owner)
    [lingering] = store.all(WORKLOAD)
    assert is_deleting(lingering)
    assert names(store, CONFIG_MAP) == ["owned"]

    store.replace(WORKLOAD, with_metadata(lingering, finalizers=[]))
    assert store.all(WORKLOAD) == store.all(CONFIG_MAP) == []


async def test_a_pod_on_a_node_stays_until_its_processes_are_gone(store):
    owner = store.insert(WORKLOAD, document("owner"))
    store.insert(POD, document("bound", owner, spec={"nodeName": "box"}))
    store.insert(POD, document("unbound", owner, spec={}))

    store.remove(WORKLOAD, owner)
    [pod] = store.all(POD)
    assert (name_of(pod), is_deleting(pod)) == ("bound", True)

    store.replace_status(POD, with_status(pod, phase="Failed"))
    assert store.all(POD) == []


async def test_a_shared_dependent_goes_with_its_last_owner(store):
    owners = [store.insert(WORKLOAD, document(name)) for name in "ab"]
    store.insert(CONFIG_MAP, document("shared", *owners))
    store.remove(WORKLOAD, owners[0])
    assert names(store, CONFIG_MAP) == ["shared"]
    store.remove(WORKLOAD, owners[1])
    assert names(store, CONFIG_MAP) == []


async def test_a_chain_of_owners_of_any_length_is_deleted(store):
    first = last = store.insert(CONFIG_MAP, document("first"))
    for index in range(2000):
        last = store.insert(CONFIG_MAP, document(f"link-{index}", last))
    store.remove(CONFIG_MAP, first)
    assert store.all(CONFIG_MAP) == []


async def test_a_namespace_takes_its_own_objects_with_it(store):
    lab = store.insert(NAMESPACE, {"metadata": {"name": "lab"}})
    store.insert(CONFIG_MAP, document("inside"))
    store.insert(CONFIG_MAP, document("outside", namespace="other"))
    store.remove(NAMESPACE, lab)
    assert names(store, CONFIG_MAP) == ["outside"]


async def test_a_failed_transaction_and_a_dry_run_leave_no_trace(store):
    owner = store.insert(WORKLOAD, document("owner"))
    owned = store.insert(CONFIG_MAP, document("owned", owner))
    heard = []
    store.subscribe(WORKLOAD, heard.append)

    with pytest.raises(AlreadyExists), store.transaction():
        with store.transaction():
            store.insert(WORKLOAD, document("new"))
        store.insert(WORKLOAD, document("owner"))
    with store.transaction(dry_run=True):
        store.remove(WORKLOAD, owner)
        assert store.all(CONFIG_MAP) == []

    assert store.all(WORKLOAD) == [change.obj for change in heard] == [owner]
    assert store.owned_by(uid_of(owner), CONFIG_MAP) == [owned]
    assert store.version == version_of(owned)


async def test_history_is_bounded_and_says_when_it_falls_short(store):
    obj = store.insert(WORKLOAD, document("a"))
    for count in range(HISTORY):
        obj = store.replace_status(WORKLOAD, with_status(obj, count=count))
    await store.durable()

    assert len(store.changes_since(1)) == HISTORY
    with pytest.raises(Expired):
        store.changes_since(0)


async def test_a_commit_that_fails_is_never_acknowledged(store, path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(
            "CREATE TRIGGER full BEFORE UPDATE ON counter BEGIN SELECT RAISE(ABORT, 'disk is full'); END"
        )
    store.insert(WORKLOAD, document("a"))

    with pytest.raises(StorageFailed, match="disk is full"):
        await store.durable()
    with closing(Store(path)) as reopened:
        assert reopened.all(WORKLOAD) == []


async def shelve(store, kind, *objects):
    for obj in objects:
        store.shelve(kind, obj)
    store.insert(NAMESPACE, {"metadata": {"name": f"commit-{store.version}"}})
    await store.durable()


async def test_what_is_shelved_leaves_memory_and_is_still_found_before_and_after_a_restart(path):
    def check(store):
        assert (store.at_hand(WORKLOAD), store.at_hand(CONFIG_MAP)) == ([live], [])
        assert store.all(WORKLOAD) == store.all(WORKLOAD, "lab") == [owner, live]
        assert store.all(WORKLOAD, "elsewhere") == []
        assert store.owned_by(uid_of(owner), CONFIG_MAP) == [owned]
        assert store.uids(WORKLOAD) == {uid_of(owner), uid_of(live)}
        with pytest.raises(AlreadyExists):
            store.insert(WORKLOAD, document("owner"))

    async with running(path) as store:
        owner, live = (store.insert(WORKLOAD, document(name)) for name in ("owner", "live"))
        owned = store.insert(CONFIG_MAP, document("owned", owner))
        store.shelve(CONFIG_MAP, owned)
        await shelve(store, WORKLOAD, owner)
        check(store)
    async with running(path) as store:
        check(store)


@pytest.mark.parametrize("turns", [0, 1, None], ids=["before the commit", "during it", "after it"])
async def test_a_write_takes_an_object_off_the_shelf(path, turns):
    async with running(path) as store:
        obj = store.insert(WORKLOAD, document("a"))
        store.shelve(WORKLOAD, obj)
        if turns != 0:
            await (asyncio.sleep(0) if turns else store.durable())
        edited = store.replace_status(WORKLOAD, with_status(obj, ready=True))
        await store.durable()
        assert store.all(WORKLOAD) == store.at_hand(WORKLOAD) == [edited]
    async with running(path) as store:
        assert store.all(WORKLOAD) == store.at_hand(WORKLOAD) == [edited]


async def test_a_deletion_reaches_the_shelf_at_once_and_a_dry_run_does_not(store):
    owner = store.insert(CONFIG_MAP, document("owner"))
    await shelve(store, CONFIG_MAP, owner, store.insert(CONFIG_MAP, document("owned", owner)))

    store.remove(CONFIG_MAP, owner)
    assert (names(store, CONFIG_MAP), store.census[CONFIG_MAP]) == ([], 0)
    await shelve(store, CONFIG_MAP, namesake := store.insert(CONFIG_MAP, document("owner")))
    with store.transaction(dry_run=True):
        store.remove(CONFIG_MAP, namesake)

    assert (store.all(CONFIG_MAP), store.census[CONFIG_MAP]) == ([namesake], 1)
    assert store.at_hand(CONFIG_MAP) == []


async def test_the_shelf_stays_in_order_of_age_when_one_commit_frees_a_name_and_takes_it_again(store):
    first, second = (store.insert(CONFIG_MAP, document(name)) for name in "ab")
    await store.durable()

    store.remove(CONFIG_MAP, first)
    third, namesake = (store.insert(CONFIG_MAP, document(name)) for name in "ca")
    await shelve(store, CONFIG_MAP, second, third, namesake)

    assert list(store.shelved(CONFIG_MAP)) == [second, third, namesake]


async def test_browsing_lets_others_work_and_finds_each_object_once_wherever_it_moves(store):
    made = [store.insert(WORKLOAD, document(f"w{number}")) for number in range(200)]
    await shelve(store, WORKLOAD, *made[:-1])
    turns, found = [], []
    asyncio.get_running_loop().call_soon(lambda: turns.append(len(found)))

    async for obj in store.browse(WORKLOAD):
        found.append(name_of(obj))
        if len(found) == 100:
            store.replace_status(WORKLOAD, with_status(made[-2], ready=True))
            await shelve(store, WORKLOAD, made[-1])

    assert found == list(map(name_of, made))
    assert turns[0] < 100


def run_sql(statement):
    def spoil(path):
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(statement)

    return spoil


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (run_sql("PRAGMA user_version = 99"), "newer Trainshed"),
        (run_sql("PRAGMA application_id = 7"), "not a Trainshed store"),
        (run_sql("INSERT INTO objects VALUES ('Pod', 'lab', 'a', '{oops', 0)"), "damaged"),
        (lambda path: path.write_bytes(b"junk" * 1000), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
    ],
)
def test_a_newer_or_damaged_store_is_refused_and_left_alone(path, spoil, complaint):
    Store(path).close()
    spoil(path)
    before = path.read_bytes()

    with pytest.raises(UnusableStore, match=complaint):
        Store(path)
    assert path.read_bytes() == before
