"""The provisioning controller, with the real store and admission controller, and programs that keep files."""

import base64
import json

import pytest

from tests.admission.builders import GPU, document, job, node, pod_spec
from tests.providers.builders import JOIN_TOKEN, SCRIPT
from tests.shed import eventually
from trainshed.api import documents, keys, kinds
from trainshed.api.objects import condition, dig, with_metadata
from trainshed.controllers import pools
from trainshed.controllers.feasibility import Feasibility
from trainshed.controllers.machines import LISTING_LAG
from trainshed.controllers.provisioning import PERIOD, PROVISIONING, ProvisioningController
from trainshed.server.pools import listing
from trainshed.translate import status

IDLE, STARTUP = 60, 600
POOL_PATH = "/apis/trainshed.dev/v1alpha1/resourcepools/gpu"
API_KEY = "dummy-api-key"
PROGRAM = """#!/bin/sh
cd "$1"
case $2 in
launch)
  echo "$3" >> launches
  [ -e "refuse-$TRAINSHED_POOL" ] && { echo "no capacity for $API_KEY:" $(cat) >&2; exit 1; }
  printf '{"name": "%s", "cluster": "%s", "pool": "%s"}' "$3" "$TRAINSHED_CLUSTER" "$TRAINSHED_POOL" > "$3.json"
  echo "$TRAINSHED_NODE_LABELS" > "$3.labels"
  [ ! -e lose-replies ];;
list)
  [ -e unreachable ] && exit 7
  [ -e lagging ] && { echo '[]'; exit; }
  echo "[$(for each in *.json; do [ -e "$each" ] && cat "$each" && echo; done | paste -sd,)]";;
end) rm "$3.json";;
esac
"""


class Site:
    def __init__(self, lab, folder):
        self.lab, self.folder = lab, folder
        folder.mkdir()
        (folder / "site").write_text(PROGRAM)
        (folder / "site").chmod(0o755)

    def pool(self, name="gpu", fallback=None, **fields):
        provisioner = {
            "type": "command",
            "maxInstances": 4,
            "idleTimeout": f"{IDLE}s",
            "startupTimeout": f"{STARTUP}s",
            "nodeShape": {"resources": {GPU: 8, "cpu": 16, "memory": "64Gi"}},
            "startupScript": {"name": "join", "key": "script"},
            "credentials": {"name": "cloud"},
            "command": {verb: ["site", str(self.folder), verb] for verb in ("launch", "list", "end")},
        }
        spec = {"provisioner": provisioner | fields} | ({"fallback": fallback} if fallback else {})
        return documents.prepare(kinds.RESOURCE_POOL, document(kinds.RESOURCE_POOL, name, spec=spec))[0]

    async def start(self, *objects):
        """Or restart."""
        lab = self.lab
        namespaces = [document(kinds.NAMESPACE, name) for name in ("default", keys.SYSTEM_NAMESPACE)]
        await lab.start(*namespaces, secret("join", script=SCRIPT), secret("cloud", API_KEY=API_KEY), *objects)
        await lab.apply(*(write.new for write in pools.writes(lab.store)))
        store = lab.store
        self.controller = ProvisioningController(
            store,
            lab.controller.scale,
            lab.recorder,
            identity="ours",
            fetch=self._fetch,
            programs=self.folder,
            clock=lab.clock,
        )
        await self.round()

    async def _fetch(self, key):
        return self.lab.store.get(key.kind, key.name, key.namespace)

    async def round(self, after=PERIOD):
        await self.lab.wait(after)
        for pool in self.lab.store.all(kinds.RESOURCE_POOL):
            await self.controller.reconcile(pool["metadata"]["name"])
        await self.lab.wait()

    async def boot(self, *names):
        for name in names or self.machines():
            labels = dict(pair.split("=") for pair in (self.folder / f"{name}.labels").read_text().strip().split(","))
            joined = node(f"node-{name}", 8, labels)
            joined["status"]["conditions"] = [{"type": "Ready", "status": "True"}]
            await self.lab.apply(joined)

    async def busy(self, gpus=8, **fields):
        """One machine, with the job `first` on it."""
        await self.start(self.pool(**fields), job("first", "gpu", gpus))
        await self.boot()
        await self.round()
        return self.machines()[0]

    def machines(self):
        return sorted(path.stem for path in self.folder.glob("*.json"))

    def launches(self):
        return (self.folder / "launches").read_text().split()

    def set(self, flag, on=True):
        (self.folder / flag).touch() if on else (self.folder / flag).unlink()

    def report(self, name, **fields):
        path = self.folder / f"{name}.json"
        path.write_text(json.dumps({"name": name, "cluster": "ours", "pool": "gpu"} | fields))

    def counts(self, pool="gpu"):
        return dig(self.lab.get(pool, kinds.RESOURCE_POOL), "status", "provisioner", "counts", default={})

    def trouble(self):
        return self.lab.message("gpu", PROVISIONING, kinds.RESOURCE_POOL)

    def taints(self, machine):
        return [taint["key"] for taint in self.lab.get(f"node-{machine}", kinds.NODE)["spec"].get("taints", ())]


def secret(name, **entries):
    data = {key: base64.b64encode(value.encode()).decode() for key, value in entries.items()}
    return with_metadata(document(kinds.SECRET, name, data=data), namespace=keys.SYSTEM_NAMESPACE)


@pytest.fixture
def site(lab, tmp_path):
    return Site(lab, tmp_path / "site")


async def test_a1_a_pool_goes_from_no_machines_to_a_gang_and_back(site, lab):
    await site.start(site.pool())
    gang = job("gang", "gpu", 8, pods=2)
    assert (site.machines(), Feasibility(lab.store).check(gang)) == ([], None)

    await lab.apply(gang)
    await site.round()
    first, second = site.machines()
    assert lab.why("gang") == ["Waiting for machines to start in pool gpu.", "It waits for 2 machines."]
    assert lab.message("gang") == "Waiting for machines to start in pool gpu."
    await site.boot(first)
    await site.round()
    await site.round(after=300)
    assert site.counts() == listing(lab.store)[0]["machines"] == {"Starting": 1, "Idle": 1}
    await site.boot(second)
    await site.round()
    assert (lab.running, site.counts()) == ({"gang"}, {"Busy": 2})

    await lab.finish("gang")
    for after, counts in ((PERIOD, {"Idle": 2}), (IDLE, {"Closed": 2}), (PERIOD, {"Ending": 2}), (PERIOD, {})):
        await site.round(after)
        assert site.counts() == counts
    assert (site.machines(), lab.store.all(kinds.NODE), len(site.launches())) == ([], [], 2)
    story = [event["reason"] for event in lab.events("gpu") if first in event["message"]]
    assert story == ["Launched", "Joined", "Closed", "Ending", "Ended"]


async def test_a2_jobs_that_could_use_no_machine_get_none_and_say_why(site, lab):
    await site.start(site.pool(), job("large", "gpu", 8, pods=5), job("wide", "gpu", 9))

    assert site.machines() == []
    assert lab.message("large") == "It needs 40 GPUs, but pool gpu has only 32 GPUs."
    never = "Pool gpu can never supply 1 pod with 9 GPUs: it has at most 4 machines with 8 GPUs."
    assert lab.message("wide") == never
    assert Feasibility(lab.store).check(job("again", "gpu", 9)) == f"{never} Ask for less, or use another pool."


async def test_a3_failing_launches_back_off_across_a_restart_and_give_away_no_secret(site, lab, caplog):
    site.set("refuse-gpu")
    await site.start(site.pool(), job("job", "gpu", 8))
    assert lab.message("job").startswith(
        "Waiting for machines, but launches in pool gpu are failing: site exited with code 1: no capacity for [hidden]"
    )
    await site.start()
    assert len(site.launches()) == 1
    for _ in range(3):
        await site.round()
    assert len(site.launches()) == 2

    assert [event["reason"] for event in lab.events("gpu")] == ["LaunchFailed"]
    everything = caplog.text + json.dumps([c.obj for c in lab.writes if c.kind is not kinds.SECRET] + lab.why("job"))
    assert "no capacity" in everything
    for hidden in (JOIN_TOKEN, API_KEY, base64.b64encode(SCRIPT.encode()).decode()):
        assert hidden not in everything


async def test_a3_a_job_that_may_fall_back_makes_the_next_pool_grow(site, lab):
    site.set("refuse-gpu")
    await site.start(site.pool(fallback=["steady"]), site.pool("steady"), job("job", "gpu", 8, pods=2))
    await site.round()

    assert (site.counts(), site.counts("steady")) == ({}, {"Starting": 2})
    await site.boot()
    assert lab.running == {"job"}


async def test_a3_a_machine_that_never_registers_is_ended_at_the_deadline(site, lab):
    await site.start(site.pool(), job("job", "gpu", 8))
    (silent,) = site.machines()

    await site.round(after=STARTUP)

    assert site.machines() == []
    assert lab.message("job").endswith(f"machine {silent} did not join in time: no node has registered for it")


async def test_a4_a_closed_machine_is_rechecked_before_it_is_ended(site, lab):
    machine = await site.busy()
    await lab.finish("first")
    await site.round()
    await site.round(after=IDLE)
    assert site.taints(machine) == [keys.CLOSED]

    await lab.apply(job("late", "gpu", 8, pod={"tolerations": [{"operator": "Exists"}]}))
    assert lab.running == set()
    await site.round()

    assert (lab.running, site.launches(), site.taints(machine)) == ({"late"}, [machine], [])


@pytest.mark.parametrize(("owner", "counts"), [("ReplicaSet", {"Busy": 1}), ("DaemonSet", {"Ending": 1})])
async def test_a4_a_pod_that_lands_on_a_closing_node_keeps_it_unless_every_node_has_one(site, lab, owner, counts):
    machine = await site.busy()
    await lab.finish("first")
    await site.round()
    await site.round(after=IDLE)

    pod = document(kinds.POD, "other", spec=pod_spec(0, nodeName=f"node-{machine}"))
    await lab.apply(
        with_metadata(pod, ownerReferences=[{"apiVersion": "apps/v1", "kind": owner, "name": "o", "uid": "o"}])
    )
    await site.round()

    assert site.counts() == counts


async def test_a_launch_whose_reply_is_lost_is_not_doubled(site, lab):
    site.set("lose-replies")
    site.set("lagging")
    await site.start(site.pool(), job("job", "gpu", 8))
    await site.start()
    await site.round(after=10)
    (machine,) = site.machines()
    assert site.launches() == [machine, machine]

    site.set("lagging", False)
    await site.round(after=60)
    assert (site.counts(), len(site.launches())) == ({"Starting": 1}, 2)


async def test_machines_are_found_again_by_their_tags_and_others_are_left_alone(site, lab):
    site.report("forgotten")
    site.report("theirs", cluster="another")
    await site.start(site.pool())
    assert site.counts() == {"Starting": 1}

    await site.round(after=STARTUP)
    assert site.machines() == ["theirs"]


@pytest.mark.parametrize("fault", ["unreachable", "lagging"])
async def test_a_listing_that_fails_or_leaves_a_machine_out_stops_no_work(site, lab, fault):
    await site.busy()
    site.set(fault)

    await site.round(after=STARTUP)

    assert (lab.running, site.counts()) == ({"first"}, {"Busy": 1})
    assert ("cannot list the machines" in site.trouble()) == (fault == "unreachable")


async def test_a_reclaimed_machine_is_a_preemption_with_time_to_save(site, lab):
    machine = await site.busy(spot=True)

    site.report(machine, state="reclaimed")
    await site.round()
    assert lab.condition("first", status.EVICTED) == ("True", status.PREEMPTED)
    assert (site.machines(), site.taints(machine)) == ([machine], [keys.CLOSED])

    await lab.release("first")
    await site.round()
    assert site.counts() == {"Starting": 1, "Ending": 1}
    assert machine not in site.machines()


async def test_a_deleted_pool_outlasts_its_machines(site, lab):
    await site.busy(minInstances=1)

    await lab.delete(kinds.RESOURCE_POOL, "gpu")
    await site.round()
    assert site.counts() == {"Busy": 1}
    await lab.finish("first")
    for _ in range(3):
        await site.round()

    assert (site.machines(), lab.store.all(kinds.RESOURCE_POOL)) == ([], [])


async def test_machines_are_not_forgotten_when_the_provisioner_is_removed(site, lab):
    await site.busy()

    await lab.apply(lab.get("gpu", kinds.RESOURCE_POOL) | {"spec": {}})
    await site.round()

    assert site.trouble().startswith("The pool has 1 machine in command, where its provisioner no longer points.")


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_launch_whose_reply_is_lost_is_not_forgotten_when_the_provisioner_changes(site, lab, restarts):
    site.set("lose-replies")
    site.set("lagging")
    await site.start(site.pool(minInstances=1))

    await lab.apply(lab.get("gpu", kinds.RESOURCE_POOL) | {"spec": {}})
    await (site.start() if restarts else site.round())
    assert site.trouble().startswith("The pool may have a machine from a launch that seemed to fail in command")

    site.set("lagging", False)
    if restarts:
        await lab.edit(kinds.RESOURCE_POOL, "gpu", **site.pool(minInstances=1)["spec"])
    await site.round()
    assert (site.counts(), len(site.machines())) == ({"Starting": 1}, 1)


async def test_a_launch_that_really_failed_holds_up_a_change_only_while_listings_may_lag(site, lab):
    site.set("refuse-gpu")
    await site.start(site.pool(minInstances=1))
    await lab.apply(lab.get("gpu", kinds.RESOURCE_POOL) | {"spec": {}})

    await site.round(after=LISTING_LAG)
    await site.round()

    assert condition(lab.get("gpu", kinds.RESOURCE_POOL), PROVISIONING) is None


async def test_a_deleted_pool_waits_for_a_machine_whose_launch_had_no_reply(site, lab):
    site.set("lose-replies")
    site.set("lagging")
    await site.start(site.pool(minInstances=1))
    await lab.delete(kinds.RESOURCE_POOL, "gpu")
    await site.round()

    site.set("lagging", False)
    for after in (PERIOD, STARTUP, PERIOD):
        await site.round(after)

    assert (site.machines(), lab.store.all(kinds.RESOURCE_POOL)) == ([], [])


@pytest.mark.parametrize("machines", [0, 1])
async def test_a_pool_whose_provider_cannot_be_reached_is_deleted_only_if_it_has_launched_nothing(site, lab, machines):
    await site.start(site.pool(minInstances=machines))
    site.set("unreachable")

    await lab.delete(kinds.RESOURCE_POOL, "gpu")
    await site.round()

    assert len(lab.store.all(kinds.RESOURCE_POOL)) == machines


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"credentials": {"name": "absent"}}, "there is no Secret absent in namespace trainshed-system"),
        ({"startupScript": {"name": "join", "key": "typo"}}, "Secret join has no key typo"),
        ({"startupScript": {"name": "trainshed-reports-1", "key": "tls.pem"}}, "is the operator's own"),
    ],
)
async def test_a_secret_that_cannot_be_used_is_named_and_an_edit_ends_the_pause(site, lab, fields, message):
    await site.start(site.pool(minInstances=1, **fields))
    assert message in site.trouble()

    await lab.edit(kinds.RESOURCE_POOL, "gpu", **site.pool(minInstances=1)["spec"])
    await site.round(after=0)
    assert site.counts() == {"Starting": 1}


def test_the_embedded_server_accepts_a_provisioner_and_says_that_it_does_nothing(shed, tmp_path):
    pool = Site(None, tmp_path / "site").pool(minInstances=1)

    said = shed.apply(pool).stderr

    assert "provisioner" in said
    inactive = eventually(lambda: condition(shed.api().get(POOL_PATH).json(), PROVISIONING))
    assert (inactive["status"], inactive["reason"]) == ("False", "Inactive")
    assert not (tmp_path / "site" / "launches").exists()


async def test_nothing_is_bought_past_a_groups_cap_or_for_work_that_a_more_urgent_job_holds_up(site, lab):
    fair = site.pool("fair")
    fair["spec"]["scheduler"] = {"type": "FairShare", "maxSlots": 16}
    trials = [job(f"trial-{number}", "fair", 8) for number in range(3)]
    for trial in trials:
        trial["metadata"]["annotations"][keys.GROUP] = "sweep"

    await site.start(fair, site.pool(), trials, job("wide", "gpu", 9, priority=10), job("small", "gpu", 1))

    assert (site.counts("fair"), site.counts()) == ({"Starting": 2}, {})
