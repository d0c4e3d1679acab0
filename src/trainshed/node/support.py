"""What this node cannot honour in a pod, to be said at submission."""

from collections.abc import Iterator

from trainshed.api.objects import Json


def notes(document: Json) -> list[str]:
    """About what a job or a runtime itself says. A runtime's fields are reported when it is applied, not with each job."""
    images = sorted(set(_images(document["spec"])))
    if not images:
        return []
    return [f"image {', '.join(images)} is not used: on this machine commands run in the submitter's environment"]


def review(templates: list[Json]) -> list[str]:
    """About the pods that a job will really have."""
    names = {c["name"] for template in templates for c in template["spec"]["containers"] if not c.get("command")}
    return [f"container {name} has no command, so the job will fail: no image is run here" for name in sorted(names)]


def _images(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        if isinstance(image := value.get("image"), str):
            yield image
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _images(item)
