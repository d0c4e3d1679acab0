"""Feeds the scheduler from the cluster's objects, writes its decisions back, and explains them."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from itertools import batched
from typing import NoReturn

from trainshed.api.configuration import Configuration
from trainshed.api.kinds import CLUSTER_QUEUE, WORKLOAD_PRIORITY_CLASS
from trainshed.api.objects import Json, name_of, true_condition, uid_of
from trainshed.cluster.interface import Cluster
from trainshed.controllers.decisions import DecisionWriter
from trainshed.controllers.events import Recorder
from trainshed.controllers.ledger import Ledger
from trainshed.controllers.priorities import PriorityController
from trainshed.controllers.queues import QueueReporter
from trainshed.controllers.rush import Rush
from trainshed.controllers.waiting import WaitReporter
from trainshed.controllers.watchdog import Watchdog
from trainshed.controllers.work import TURN
from trainshed.scheduler import effects, events
from trainshed.scheduler.fleets import Fleet, Scaling
from trainshed.translate import evictions, explanation, status, words, workloads
from trainshed.translate.evictions import Eviction
from trainshed.translate.explanation import Explanation

OBJECTS_PER_TURN = 1000
"""How many changed objects are read before the event loop gets a turn."""
ESTIMATE_STEPS_PER_TURN = 8
"""A step takes a millisecond or two, so this is about as long as other workers' turns."""


class AdmissionController:
    def __init__(
        self,
        cluster: Cluster,
        configuration: Configuration,
        recorder: Recorder,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._cluster, self._configuration, self._clock = cluster, configuration, clock
        self._ledger = Ledger(cluster, configuration, recorder, clock)
        self._scheduler = self._ledger.scheduler
        pods_ready, rush = configuration.wait_for_pods_ready, Rush(clock)
        block_admission = bool(pods_ready and pods_ready.block_admission)
        self._decisions = DecisionWriter(self._ledger, rush, block_admission=block_admission)
        self._waits = WaitReporter(self._ledger, self._decisions, rush)
        self._queues = QueueReporter(self._ledger, self._decisions, rush, fair_sharing=bool(configuration.fair_sharing))
        self._priorities = PriorityController(cluster)
        self._watchdog = Watchdog(cluster, pods_ready, recorder, clock)
        self._ledger.on_event.extend([rush.on_event, self._on_event])

    async def run(self) -> None:
        await self._catch_up()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._decide())
            for part in (self._decisions, self._waits, self._queues, self._priorities, self._watchdog):
                group.create_task(part.run())

    async def why(self, workload: Json) -> Explanation:
        self._ledger.catch_up()
        entry = self._ledger.entries.get(uid_of(workload))
        if entry is None:
            finished = true_condition(workload, status.FINISHED)
            return explanation.plain("It has finished." if finished else "It is in no queue.")
        if entry.fault:
            return explanation.plain(words.unreadable(entry.fault))
        speaker = self._ledger.speaker(entry.known)
        if admission := self._scheduler.admission(uid_of(workload)):
            return explanation.holding(entry.obj, admission, speaker)
        if entry.refusal and entry.refused_until > self._clock():
            return explanation.plain(entry.refusal)
        outlook = self._scheduler.why(uid_of(workload))
        assert outlook is not None
        told = explanation.waiting(outlook, speaker, self._priority_values())
        if not explanation.awaits_ends(outlook):
            return told
        return explanation.with_estimate(told, speaker, await self.estimates(uid_of(workload)))

    async def estimates(self, uid: str | None = None) -> Mapping[str, int | None]:
        """When the Workloads that wait should start, by uid. Others get their turn while one or all are worked out."""
        self._ledger.catch_up()
        estimates = self._scheduler.estimates()
        for _ in batched(estimates.steps(uid), ESTIMATE_STEPS_PER_TURN, strict=False):
            await asyncio.sleep(0)
        return estimates

    def preview(self, workload: Json) -> Explanation:
        """What would happen to a Workload that is not stored, if it were submitted now."""
        self._ledger.catch_up()
        spec = workloads.unstored_spec(workload, self._clock())
        outlook, speaker = self._scheduler.preview(spec), self._ledger.speaker(spec)
        return explanation.waiting(outlook, speaker, self._priority_values(), preview=True)

    def afresh(self) -> AdmissionController:
        """Another, never to be run, that has read the whole cluster as it is now: uncommitted changes included."""
        other = AdmissionController(self._cluster, self._configuration, Recorder(self._cluster), self._clock)
        other._ledger.catch_up()
        other._scheduler.schedule()
        return other

    def queue_positions(self) -> dict[str, int]:
        """For each Workload in line, by uid, its place in its ClusterQueue, from 1."""
        self._ledger.catch_up()
        lines = (self._scheduler.queue_order(name_of(queue)) for queue in self._cluster.all(CLUSTER_QUEUE))
        return {uid: place for line in lines for place, uid in enumerate(line, 1)}

    def scale(self, observed: Fleet) -> Scaling:
        """What a pool that has these machines should do now."""
        self._ledger.catch_up()
        return self._scheduler.scale(observed)[observed.spec.pool]

    def _priority_values(self) -> dict[str, int]:
        return {name_of(c): c["value"] for c in self._cluster.all(WORKLOAD_PRIORITY_CLASS) if "value" in c}

    async def _catch_up(self) -> None:
        while not self._ledger.catch_up(OBJECTS_PER_TURN):
            await asyncio.sleep(0)

    async def _decide(self) -> NoReturn:
        news = self._ledger.news
        while True:
            await self._catch_up()
            news.clear()
            turn_ends = time.monotonic() + TURN
            while True:
                for effect in self._scheduler.schedule(max_cycles=1):
                    self._apply(effect)
                if not self._scheduler.busy or time.monotonic() > turn_ends:
                    break
            self._queues.on_decided()
            if self._scheduler.busy:
                await asyncio.sleep(0)
                continue
            due = self._scheduler.next_due()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if due is None else due - self._clock()):
                    await news.wait()

    def _apply(self, effect: effects.Effect) -> None:
        match effect:
            case effects.Admit(uid, admission):
                self._decisions.admit(self._ledger.entries[uid], admission)
            case effects.Evict(uid, cause):
                entry = self._ledger.entries[uid]
                self._decisions.evict(entry, evictions.eviction(cause, self._ledger.speaker(entry.known)))
            case effects.Waiting(uids):
                for uid in uids:
                    self._waits.add(uid)

    def _on_event(self, event: events.Event) -> None:
        """Our own jobs see their pods go with a node. Another controller has to be told, as Kueue would tell it."""
        if not isinstance(event, events.NodeRemoved):
            return
        for uid, entry in self._ledger.entries.items():
            admission = None if entry.waits or workloads.is_ours(entry.obj) else self._scheduler.admission(uid)
            if admission and any(p.node == event.name for pod_set in admission.pod_sets for p in pod_set.places):
                self._decisions.evict(entry, Eviction(None, status.NODE_FAILURES, f"Node {event.name} is gone."))
