"""Rules that span several objects."""

from collections.abc import Callable

from trainshed.api.errors import Cause, Invalid
from trainshed.api.objects import Json, dig, name_of


def check_cohort_tree(cohort: Json, lookup: Callable[[str], Json | None]) -> None:
    """Refuse a Cohort that would be its own ancestor. `lookup` gives the stored Cohort of a name, if there is one."""
    chain = [name_of(cohort)]
    parent = dig(cohort, "spec", "parentName")
    while parent:
        if parent in chain:
            cycle = " -> ".join([*chain, parent])
            message = f"would make a cycle ({cycle}); choose a parent that is not this cohort or beneath it"
            raise Invalid("Cohort", chain[0], [Cause("spec.parentName", message)])
        chain.append(parent)
        parent = dig(lookup(parent) or {}, "spec", "parentName")
