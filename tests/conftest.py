import pytest

from tests.nvml import cards  # noqa: F401
from tests.shed import opened


@pytest.fixture
def unstarted(tmp_path):
    """A home with no server yet."""
    with opened(tmp_path) as shed:
        yield shed


@pytest.fixture
def shed(unstarted):
    """A server of the test's own, with 8 declared GPUs and 16 CPUs."""
    return unstarted.serve("--gpus", 8, "--cpus", 16)


@pytest.fixture(scope="module")
def shared_shed(tmp_path_factory):
    """The same, shared by a module's tests."""
    with opened(tmp_path_factory.mktemp("shed")) as shed:
        yield shed.serve("--gpus", 8, "--cpus", 16)
