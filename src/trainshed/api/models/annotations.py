"""Our own annotations that people write, and their values."""

from collections.abc import Callable, Mapping

from trainshed.api import duration, keys
from trainshed.api.errors import Cause
from trainshed.api.model import Faults, either, nearest, unparsable
from trainshed.api.models.meta import INT32_MAX, ObjectMeta

Parser = Callable[[str], object]


def _count(text: str) -> None:
    if not (text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= INT32_MAX):
        raise ValueError(f'{text!r} is not a count; write a whole number in quotes, such as "3"')


def _one_of(*choices: str) -> Parser:
    def parse(text: str) -> None:
        if text not in choices:
            raise ValueError(f"must be {either([repr(choice) for choice in choices])}, not {text!r}")

    return parse


_ON_JOBS: Mapping[str, Parser] = {
    keys.OWNER: str,
    keys.GRACE: duration.parse,
    keys.RETRIES: _count,
    keys.CANCEL: _one_of("true"),
    keys.NUM_PROC_PER_NODE: _one_of("auto", "cpu", "gpu"),
    keys.MPI_VERSION: _one_of("v2beta1"),
}
_ON_QUEUES: Mapping[str, Parser] = {
    keys.OWNER: str,
    keys.MIN_RUN_TIME: duration.parse,
    keys.PREEMPTION_DELAY: duration.parse,
    keys.MAX_RUNNING_JOBS: _count,
    keys.MAX_JOBS_PER_USER: _count,
    keys.MAX_GPUS_PER_USER: _count,
}


def job_annotation_faults(metadata: ObjectMeta) -> Faults:
    return _faults(metadata, _ON_JOBS)


def queue_annotation_faults(metadata: ObjectMeta) -> Faults:
    return _faults(metadata, _ON_QUEUES)


def _faults(metadata: ObjectMeta, known: Mapping[str, Parser]) -> Faults:
    for key, value in (metadata.annotations or {}).items():
        field = f"metadata.annotations[{key}]"
        if key in known:
            yield from unparsable(field, known[key], value)
        elif key.startswith("trainshed.dev/"):
            close = nearest(key.partition("/")[2], (name.partition("/")[2] for name in known))
            yield Cause(field, "means nothing on this kind; " + (f"did you mean {close}?" if close else "remove it"))
