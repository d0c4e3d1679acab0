"""Who may use a queue, a pool or a priority, as administrators have written on it."""

from trainshed.api import keys
from trainshed.api.errors import Forbidden
from trainshed.api.objects import Json, annotations_of, name_of
from trainshed.server.identity import User

EVERYONE = "*"


def listed(obj: Json, key: str) -> list[str]:
    return [name for part in annotations_of(obj).get(key, "").split(",") if (name := part.strip())]


def check_place(user: User, place: Json) -> None:
    """A queue or a pool that names nobody is open to all."""
    if is_restricted(place) and not _names(user, place):
        noun = "pool" if place["kind"] == "ResourcePool" else "queue"
        raise Forbidden(f"{noun} {name_of(place)} is for {audience(place)}; ask an administrator to add you")


def check_priority(user: User, priority: Json, queue: Json | None) -> None:
    """One above normal stops other people's jobs, so it is nobody's until it is given."""
    is_open = not is_restricted(priority) and priority["value"] <= 0
    if not (is_open or _names(user, priority) or name_of(priority) in listed(queue or {}, keys.PRIORITIES)):
        fix = f" with `trainshed queue set {name_of(queue)} --priorities {name_of(priority)}`" if queue else ""
        raise Forbidden(f"priority {name_of(priority)} is for {audience(priority)}; an administrator can allow it{fix}")


def is_restricted(obj: Json) -> bool:
    return keys.USERS in annotations_of(obj) or keys.GROUPS in annotations_of(obj)


def _names(user: User, obj: Json) -> bool:
    return bool({user.name, EVERYONE} & set(listed(obj, keys.USERS)) or user.groups & set(listed(obj, keys.GROUPS)))


def audience(obj: Json) -> str:
    named = [*listed(obj, keys.USERS), *(f"the group {group}" for group in listed(obj, keys.GROUPS))]
    return "everyone" if EVERYONE in named else ", ".join(named) or "administrators"
