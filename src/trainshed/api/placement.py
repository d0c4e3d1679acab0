"""Where the scheduler put each pod of a gang, as kept on its Workload."""

import msgspec

from trainshed.api import keys
from trainshed.api.objects import Json, annotations_of, labels_of, with_annotations


class Place(msgspec.Struct, frozen=True, array_like=True):
    node: str
    devices: tuple[str, ...] = ()


class Placement(msgspec.Struct, frozen=True):
    """Written just before `status.admission`, and meaningless without one."""

    id: str
    """New for each admission, which tells a second admission from one that is not yet given back."""
    places: dict[str, tuple[Place, ...]]
    """By pod set, in the order of the pods."""

    def of(self, pod: Json) -> Place:
        """Where another scheduler picks the nodes, its pick. Until it has made one, the node is empty."""
        if keys.HANDOFF in annotations_of(pod):
            return Place(pod["spec"].get("nodeName", ""))
        return self.places[labels_of(pod)[keys.ROLE]][int(annotations_of(pod)[keys.SLOT])]


def placement_of(workload: Json) -> Placement | None:
    text = annotations_of(workload).get(keys.PLACEMENT)
    return msgspec.json.decode(text, type=Placement) if text else None


def with_placement(workload: Json, placement: Placement) -> Json:
    return with_annotations(workload, {keys.PLACEMENT: msgspec.json.encode(placement).decode()})
