import contextlib

import pytest

from liveweights import Publisher
from tests.trainer.processes import Nursery
from tests.trainer.tools import Watched


@pytest.fixture(scope="session")
def nursery():
    with contextlib.closing(Nursery()) as nursery:
        yield nursery


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(nursery, stack):
    """Start `count` servers with the arguments of `StandIn`."""

    def start(count=1, **arguments):
        servers = [nursery.fork("servers", **{"timeout": 120.0, **arguments}) for _ in range(count)]
        return [stack.enter_context(server) for server in servers]

    return start


@pytest.fixture
def connect(stack):
    def connect(servers, **options):
        return stack.enter_context(Publisher([Watched(server.url) for server in servers], **options))

    return connect
