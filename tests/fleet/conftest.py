"""A real Ray on loopback, whose actors run stand-ins. An __init__.py here could hide the `ray` package."""

import contextlib
import tempfile

import pytest
import ray
from ray.cluster_utils import Cluster

from liveweights.fleet import Fleet, Loopback
from tests.fleet.launch import Toy
from tests.fleet.tools import Hatchery, add_node
from tests.trainer.processes import Nursery


@pytest.fixture(scope="session")
def nursery():
    with contextlib.closing(Nursery()) as nursery:
        yield nursery


@pytest.fixture
def hatchery(nursery):
    # A socket's path has to be shorter than pytest's.
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Hatchery(f"{folder}/toy", nursery)) as hatchery:
        yield hatchery


@pytest.fixture(scope="module")
def loopback():
    with Loopback() as loopback:
        yield loopback


@pytest.fixture(scope="module")
def cluster(loopback):
    """A head node with room for four servers, and one seat."""
    cluster = Cluster()
    try:
        config = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "worker_niceness": 0}
        add_node(cluster, loopback, resources={"room": 4, "seat": 1}, _system_config=config)
        with loopback.applied():
            ray.init(cluster.address)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture
def start(cluster, hatchery):
    """Start a fleet of stand-ins."""
    with contextlib.ExitStack() as stack:

        def start(size, **options):
            options = {"resources": {"room": 1}, "launch": Toy, "timeout": 240.0, **options}
            return stack.enter_context(Fleet(hatchery.path, size=size, **options))

        yield start
