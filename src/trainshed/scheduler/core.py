"""The scheduler's one door."""

from trainshed.scheduler.effects import Effect
from trainshed.scheduler.events import Event
from trainshed.scheduler.reasons import Reason
from trainshed.scheduler.reports import Changes, ClusterQueueStatus, LocalQueueStatus, Outlook
from trainshed.scheduler.specs import Admission, Settings, WorkloadSpec


class Scheduler:
    """Events in, effects out. The same calls always give the same answers."""

    def __init__(self, settings: Settings | None = None) -> None:
        raise NotImplementedError

    def handle(self, event: Event) -> None:
        """Take note of a change. Nothing is decided until `schedule`."""
        raise NotImplementedError

    def schedule(self, max_cycles: int | None = None) -> list[Effect]:
        """Decide until nothing is left to decide, or for `max_cycles`. A cycle tries one head from each queue."""
        raise NotImplementedError

    @property
    def busy(self) -> bool:
        """Whether `schedule` has more to do without any new event."""
        raise NotImplementedError

    def next_due(self) -> int | None:
        """The next time at which a `TimePassed` could change anything."""
        raise NotImplementedError

    def admission(self, uid: str) -> Admission | None:
        """What the workload holds, if anything."""
        raise NotImplementedError

    def why(self, uid: str, *, remedies: bool = True) -> Outlook | None:
        """Why the workload waits, worked out now. None if it is admitted or unknown.

        Remedies cost several trial decisions: leave them out when wording a condition.
        """
        raise NotImplementedError

    def preview(self, spec: WorkloadSpec) -> Outlook:
        """What would happen if this workload were submitted now. Nothing changes."""
        raise NotImplementedError

    def never_fits(self, spec: WorkloadSpec) -> Reason | None:
        """Why these queues and nodes could not hold the workload even if idle, or None if they could.

        Stop policies, delays, cordons, others' pods and unavailable GPUs are taken to pass.
        """
        raise NotImplementedError

    def queue_order(self, cluster_queue: str) -> list[str]:
        """The uids of the workloads in line, first to last."""
        raise NotImplementedError

    def cluster_queue_status(self, name: str) -> ClusterQueueStatus | None:
        raise NotImplementedError

    def local_queue_status(self, namespace: str, name: str) -> LocalQueueStatus | None:
        raise NotImplementedError

    def cohort_share(self, name: str) -> int | None:
        """The cohort's weighted share, as in `ClusterQueueStatus`."""
        raise NotImplementedError

    def take_changes(self) -> Changes:
        """Whose status may have changed since the last call."""
        raise NotImplementedError
