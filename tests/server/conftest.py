"""Servers that the tests share. Each starts when it is first asked for, and serves `a` at the start of a test."""

import os

import pytest

from tests.server.harness import (
    CUSTOM_LOADER,
    DRAFT_CONFIG,
    MSGPACK,
    OVERLAP,
    Server,
    Version,
    on_demand,
    standalone_draft,
)
from tests.store.conftest import s3_options  # noqa: F401

_LOADER = f"--custom-weight-loader={CUSTOM_LOADER}"


@pytest.fixture(scope="session")
def make_version(tmp_path_factory):
    def make(label, family, seed, **config):
        return Version(tmp_path_factory.mktemp(family) / label, family, seed, **config)

    return make


@pytest.fixture(scope="session")
def a(make_version):
    return make_version("a", "llama", 0)


@pytest.fixture(scope="session")
def b(make_version):
    return make_version("b", "llama", 1)


@pytest.fixture(scope="session")
def c(make_version):
    return make_version("c", "llama", 2)


@pytest.fixture(scope="session")
def draft_a(make_version):
    return make_version("draft-a", "llama", 3, **DRAFT_CONFIG)


@pytest.fixture(scope="session")
def shared(request, a):
    """By name, a running server."""
    recipes = {
        "tp1": lambda: Server(a, "--enable-metrics", "--enable-memory-saver", _LOADER),
        "tp2": lambda: Server(a, "--tp-size=2", _LOADER, env=MSGPACK),
        "dp2": lambda: Server(a, "--dp-size=2"),
        "guarded": lambda: Server(a, key="secret", env=OVERLAP | {"LIVEWEIGHTS_COMMIT": "copy"}),
        "drafted": lambda: Server(a, *standalone_draft(request.getfixturevalue("draft_a").path)),
    }
    with on_demand(recipes) as get:
        yield get


def _serving_a(name, doc):
    def fixture(shared):
        server = shared(name).reset()
        seen = os.path.getsize(server.process.log_path)
        yield server
        print(server.process.log_path.read_bytes()[seen:][-6000:].decode(errors="replace"))
        assert server.process.alive

    fixture.__doc__ = doc
    return pytest.fixture(name=name)(fixture)


tp1 = _serving_a("tp1", "With metrics, the memory saver's flag and the custom loader.")
tp2 = _serving_a("tp2", "On the msgpack wire, with the custom loader.")
dp2 = _serving_a("dp2", "Two replicas.")
guarded = _serving_a("guarded", "As on a GPU, it overlaps its steps and commits by copying. It has an admin key.")
drafted = _serving_a("drafted", "With `draft_a` as a STANDALONE draft, which is not reset. A token takes a second.")


@pytest.fixture
def server(request):
    """For `parametrize("server", ["tp1", "tp2"], indirect=True)`."""
    return request.getfixturevalue(request.param)
