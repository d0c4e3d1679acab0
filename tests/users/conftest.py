import pytest

from tests.users.box import shared


@pytest.fixture(scope="session")
def box(tmp_path_factory):
    """A system server. Ada is in the group vision, Bob is in none, and Olga is an administrator."""
    with shared(tmp_path_factory.mktemp("box")) as box:
        box.root.serve("--system", "--gpus", 8, "--cpus", 16, "--admin-group", "operators")
        yield box
