"""From a job of any kind to its gang: the kind's own reading, then what all kinds have in common."""

import math
import re
from dataclasses import replace
from functools import lru_cache

import msgspec

from trainshed.api import duration, keys, kinds, quantity
from trainshed.api.objects import Json, annotations_of, dig, labels_of, name_of
from trainshed.jobs import batch, legacy, podsets, trainjob, yunikorn
from trainshed.jobs.containers import all_containers
from trainshed.jobs.findings import Findings
from trainshed.jobs.gang import Gang, Role

_DNS_LABEL = re.compile("[a-z]([-a-z0-9]*[a-z0-9])?")
_MAX_LABEL = 63
_READERS = {kinds.BATCH_JOB.name: batch.read, **legacy.READERS}

_WRITTEN_METADATA = ("name", "namespace", "labels", "annotations")
_REMEMBERED_SIZE = 16_000
"""In bytes, of a job with its runtime."""


def describe(job: Json, runtime: Json | None) -> Gang:
    """Raises Invalid for whatever would otherwise be accepted and then stuck.

    A new job is checked, queued and started in quick succession, so the latest answers are remembered.
    """
    written = {field: value for field, value in job["metadata"].items() if field in _WRITTEN_METADATA}
    text = msgspec.json.encode((job | {"metadata": written, "status": {}}, runtime))
    return replace(_remembered(text), job=job) if len(text) <= _REMEMBERED_SIZE else _describe(job, runtime)


@lru_cache(maxsize=512)
def _remembered(text: bytes) -> Gang:
    return _describe(*msgspec.json.decode(text))


def _describe(job: Json, runtime: Json | None) -> Gang:
    findings = Findings(job)
    gang = _read(job, runtime, findings)
    _check_names(gang, findings)
    for role in gang.roles:
        _check_template(role, findings)
        podsets.check_topology(role, findings)

    labels = labels_of(job)
    retries = findings.whole_number(
        f"metadata.annotations[{keys.RETRIES}]", annotations_of(job).get(keys.RETRIES), least=0
    )
    pod_classes = (role.template["spec"].get("priorityClassName") for role in gang.roles)
    gang = replace(
        gang,
        queue=labels.get(keys.QUEUE_NAME) or gang.queue,
        priority_class=labels.get(keys.PRIORITY_CLASS) or None,
        pod_priority_class=gang.pod_priority_class or next(filter(None, pod_classes), None),
        time_limit=findings.whole_number(
            f"metadata.labels[{keys.MAX_EXEC_TIME}]", labels.get(keys.MAX_EXEC_TIME), least=1
        ),
        retries=gang.retries if retries is None else retries,
        grace=_grace(gang, findings),
    )
    start_timeout = yunikorn.start_timeout(gang, findings)
    findings.settle()
    return replace(gang, start_timeout=start_timeout, notes=tuple(dict.fromkeys(findings.notes)))


def _read(job: Json, runtime: Json | None, findings: Findings) -> Gang:
    if "kueue.x-k8s.io/multikueue" in (dig(job, "spec", "managedBy"), dig(job, "spec", "runPolicy", "managedBy")):
        field = "spec.managedBy" if "managedBy" in job["spec"] else "spec.runPolicy.managedBy"
        findings.refuse(field, "MultiKueue is not supported; remove the field to run the job here")
    if job["kind"] == kinds.TRAIN_JOB.name:
        return trainjob.read(job, runtime, findings)
    return _READERS[job["kind"]](job, findings)


def _grace(gang: Gang, findings: Findings) -> int:
    if (text := annotations_of(gang.job).get(keys.GRACE)) is not None:
        try:
            return math.ceil(duration.parse(text))
        except ValueError as error:
            findings.refuse(f"metadata.annotations[{keys.GRACE}]", str(error))
    written = (role.template["spec"].get("terminationGracePeriodSeconds") for role in gang.roles)
    return max((seconds for seconds in written if seconds is not None), default=gang.grace)


def _check_names(gang: Gang, findings: Findings) -> None:
    name = name_of(gang.job)
    if not _DNS_LABEL.fullmatch(name):
        rule = "lower-case letters, digits and '-', from a letter to a letter or digit"
        findings.refuse("metadata.name", f"becomes part of host names, so it must consist of {rule}")
    longest = max((gang.dialect.hostname(role, role.total - 1) for role in gang.roles), key=len)
    if (excess := len(longest) - _MAX_LABEL) > 0:
        findings.refuse(
            "metadata.name",
            f'gives the host name "{longest}", which is over {_MAX_LABEL} characters; '
            f"shorten the name to {len(name) - excess}",
        )


def _check_template(role: Role, findings: Findings) -> None:
    """Faults that only a pod's creation would show, long after the job was accepted."""
    spec, field = role.template["spec"], f"{role.template_field}.spec"
    if spec.get("nodeName"):
        findings.refuse(f"{field}.nodeName", f"the scheduler picks the nodes; use a nodeSelector on {keys.HOSTNAME}")
    if spec.get("hostname"):
        findings.note(f"{field}.hostname", "is replaced: each pod gets a host name of its own")
    volumes = {volume["name"] for volume in spec.get("volumes") or ()}
    for container in all_containers(spec):
        here = f"{field}.containers[{container['name']}]"
        for mount in container.get("volumeMounts") or ():
            if mount["name"] not in volumes:
                findings.refuse(f"{here}.volumeMounts", f'the pod has no volume "{mount["name"]}"; add it to volumes')
        requests = dig(container, "resources", "requests", default={})
        for resource, limit in dig(container, "resources", "limits", default={}).items():
            if resource in requests and quantity.parse(requests[resource], resource) > quantity.parse(limit, resource):
                findings.refuse(
                    f"{here}.resources.requests[{resource}]",
                    f"{requests[resource]} is above the limit of {limit}; lower it, or raise the limit",
                )
