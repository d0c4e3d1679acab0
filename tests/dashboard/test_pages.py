"""The figures on the pages, from the real store and admission controller."""

import pytest

from tests.admission.builders import cluster_queue, document, flavor, queue, quota, workload
from trainshed.api import kinds
from trainshed.server.dashboard import pages
from trainshed.server.identity import User


def cohort(name, gpus=0, **spec):
    return document(kinds.COHORT, name, spec=spec | {"resourceGroups": quota(gpus)} if gpus else spec)


def limited(name, gpus, lends, **spec):
    lender = cluster_queue(name, gpus, **spec)
    lender["spec"]["resourceGroups"][0]["flavors"][0]["resources"][0]["lendingLimit"] = str(lends)
    return lender


def lent(branches):
    found = {}
    for branch in branches:
        found |= lent(branch["members"]) if "members" in branch else {branch["name"]: branch["lent_gpus"]}
    return found


@pytest.mark.parametrize(
    ("lenders", "expected"),
    [
        ([cluster_queue("a", 6, cohortName="lab"), cluster_queue("b", 2, cohortName="lab")], {"a": 3, "b": 1}),
        ([cohort("lab", 3), cluster_queue("a", 6, cohortName="lab")], {"a": 1}),
        ([limited("a", 6, lends=1, cohortName="lab"), cluster_queue("b", 3, cohortName="lab")], {"a": 1, "b": 3}),
        (
            [
                *(cohort(name, parentName="top") for name in ("lab", "other")),
                cluster_queue("a", 1, cohortName="lab"),
                cluster_queue("b", 8, cohortName="other"),
            ],
            {"a": 1, "b": 3},
        ),
    ],
    ids=["in proportion", "after what nobody is guaranteed", "within a limit", "across cohorts"],
)
async def test_the_overview_says_who_lends_what_is_borrowed(lab, lenders, expected):
    await lab.start(flavor(), lenders, queue("borrower", 0, cohortName="lab"), workload("j", "borrower", 4))
    assert lab.running == {"j"}

    shown = pages.overview(lab.store, User("ada", 0, admin=True), await pages.Line.of(lab.controller), lab.clock())

    assert lent(shown["tree"]) == expected | {"borrower": 0}
