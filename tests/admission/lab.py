"""The real store and the real controller, on a clock that moves only when a test moves it."""

import asyncio

from trainshed.api import kinds
from trainshed.api.configuration import Configuration
from trainshed.api.objects import condition, name_of, namespace_of, true_condition
from trainshed.cluster.store import Store
from trainshed.controllers.admission import AdmissionController
from trainshed.controllers.events import Recorder
from trainshed.translate import status

EPOCH = 1_800_000_000
STEP = 0.25


class Clock:
    def __init__(self):
        self.elapsed = 0.0

    def __call__(self):
        return EPOCH + self.elapsed


class Lab:
    """It plays the Workloads' owners: `release` and `finish` are theirs to call."""

    def __init__(self, path, clock):
        self.path, self.clock = path, clock
        self.store = self.controller = None
        self.writes = []
        self.expects_errors = False
        self._tasks = []

    async def start(self, *documents, configuration=None, store=Store, while_down=None):
        """Start or restart, from what is on the disk."""
        await self.stop()
        self.store = store(self.path)
        self._put(documents)
        if while_down:
            while_down()
        for kind in kinds.KINDS:
            self.store.subscribe(kind, self.writes.append)
        self.recorder = Recorder(self.store, self.clock)
        self.controller = AdmissionController(self.store, configuration or Configuration(), self.recorder, self.clock)
        self._tasks = [asyncio.create_task(part.run()) for part in (self.controller, self.recorder)]
        await self.settle()

    async def stop(self):
        if self.store:
            await self._cancel(*self._tasks)
            writer = asyncio.create_task(self.store.run())
            await self.store.durable()
            await self._cancel(writer)
            self.store.close()
            self.store = None

    async def settle(self):
        """Let everything happen that needs no time."""
        quiet = 0
        while quiet < 20:
            version = self.store.version
            await asyncio.sleep(0)
            quiet = quiet + 1 if version == self.store.version else 0
        for task in self._tasks:
            assert not task.done(), task.result()

    async def wait(self, seconds=2):
        """Two seconds are enough for reasons, queue status and events to be written."""
        steps = min(int(seconds / STEP), 8)
        for step in (seconds - steps * STEP, *[STEP] * steps):
            self.clock.elapsed += step
            await self.settle()

    async def apply(self, *documents):
        self._put(documents)
        await self.settle()

    async def edit(self, kind, name, **spec):
        obj = self.get(name, kind)
        await self.apply(obj | {"spec": obj["spec"] | spec})

    async def delete(self, kind, name):
        self.store.remove(kind, self.get(name, kind))
        await self.settle()

    async def write_status(self, workload):
        self.store.replace_status(kinds.WORKLOAD, workload)
        await self.settle()

    async def release(self, name, requeue_at=None):
        await self.write_status(status.released(self.get(name), self.clock(), requeue_at))

    async def finish(self, name):
        await self.write_status(status.finished(self.get(name), True, "Done", self.clock()))

    def get(self, name, kind=kinds.WORKLOAD):
        return self.store.get(kind, name, "default")

    def condition(self, name, kind, of=kinds.WORKLOAD):
        found = condition(self.get(name, of), kind)
        return found and (found["status"], found["reason"])

    def message(self, name, kind=status.QUOTA_RESERVED, of=kinds.WORKLOAD):
        return condition(self.get(name, of), kind)["message"]

    def why(self, name):
        """It pauses only to give others a turn, which they do not get here."""
        asking = self.controller.why(self.get(name))
        try:
            while True:
                asking.send(None)
        except StopIteration as done:
            return done.value.lines

    def events(self, name):
        return [e for e in self.store.all(kinds.EVENT) if e["involvedObject"]["name"] == name]

    @property
    def running(self):
        return {name for name, workload in self._holders() if not status.eviction_reason(workload)}

    @property
    def stopping(self):
        return {name for name, workload in self._holders() if status.eviction_reason(workload)}

    def _holders(self):
        workloads = (w for w in self.store.all(kinds.WORKLOAD) if not true_condition(w, status.FINISHED))
        return [(name_of(w), w) for w in workloads if status.admission_of(w)]

    def _put(self, documents):
        for document in documents:
            if isinstance(document, list):
                self._put(document)
                continue
            kind = kinds.BY_NAME[document["kind"]]
            exists = self.store.get(kind, name_of(document), namespace_of(document))
            (self.store.replace if exists else self.store.insert)(kind, document)

    async def _cancel(self, *tasks):
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
