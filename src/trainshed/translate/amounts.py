"""Lists of resources, between Kubernetes' quantities and the scheduler's integers."""

from trainshed.api import quantity
from trainshed.api.objects import Json
from trainshed.scheduler.specs import Amounts


def parse(quantities: Json | None) -> dict[str, int]:
    return {resource: quantity.parse(value, resource) for resource, value in (quantities or {}).items()}


def render(amounts: Amounts, times: int = 1) -> Json:
    return {resource: quantity.render(amount * times, resource) for resource, amount in amounts.items()}
