import os
from pathlib import Path

import pytest

from tests.kubernetes.lab import Lab
from tests.kubernetes.testcluster import Cluster, started


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two nodes of four GPUs. TRAINSHED_TEST_CLUSTER names the folder of one that is up already, and stays up."""
    if folder := os.environ.get("TRAINSHED_TEST_CLUSTER"):
        yield Cluster(Path(folder))
    else:
        with started(tmp_path_factory.mktemp("cluster"), "--nodes", "2", "--gpus", "4") as cluster:
            yield cluster


@pytest.fixture
def lab(cluster):
    """Needs an operator, which must outlast it."""
    lab = Lab(cluster)
    yield lab
    lab.close()
