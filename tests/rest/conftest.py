import itertools

import pytest

from tests.rest.clients import KUBECTL, Kubectl
from trainshed.api.kinds import NAMESPACE

_numbers = itertools.count()


@pytest.fixture(scope="module")
def api(shared_shed):
    with shared_shed.api() as client:
        yield client


@pytest.fixture(scope="module")
def kubeconfig(shared_shed):
    return shared_shed.kubeconfig()


@pytest.fixture
def namespace(api):
    """Tests share a server, so each has a namespace of its own, and names cluster-wide objects after it."""
    name = f"test-{next(_numbers)}"
    api.post(NAMESPACE.path(), json={"metadata": {"name": name}}).raise_for_status()
    return name


@pytest.fixture
def kubectl(kubeconfig, namespace):
    assert KUBECTL.exists(), "run scripts/install-kubectl"
    return Kubectl(kubeconfig, namespace)
