"""Adapters over servers that come, go, sleep and fail. Real SGLang servers are under tests/server."""

import asyncio
import contextlib
import socket
import subprocess
import sys

import httpx
import pytest

from liveweights import LiveWeightsError, Publisher, ServerUnavailable, UpdateRefused
from liveweights.adapters.completion import decoded, generate_request
from liveweights.adapters.generator import Generator
from liveweights.adapters.sampler import Sampler
from liveweights.adapters.trl import Client
from liveweights.trainer.client import Server
from tests import toy
from tests.standin import StandIn


@pytest.fixture
def pair():
    """Two servers that can be told apart by their labels."""
    with StandIn() as one, StandIn() as two:
        for server, label in ((one, "one"), (two, "two")):
            with Publisher(server.url) as publisher:
                publisher.publish(toy.weights(1), label)
        yield one, two


@pytest.fixture
def nobody():
    """The URL of a port that is held, and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def test_the_generator_follows_a_publishers_servers(pair):
    one, two = pair

    async def run(publisher):
        async with Generator(publisher) as generator:

            async def labels():
                groups = await asyncio.gather(*(generator.generate([1]) for _ in range(4)))
                return sorted(group[0].versions[0] for group in groups)

            assert await labels() == ["one"] * 4
            publisher.servers = [*publisher.servers, Server(two.url)]
            assert await labels() == ["one", "one", "two", "two"]
            await generator.update_weights(toy.weights(2), "both")
            assert await labels() == ["both"] * 4
            publisher.servers = publisher.servers[1:]
            await generator.update_weights(toy.weights(3), "last")
            assert await labels() == ["last"] * 4
            publisher.servers = []
            with pytest.raises(ServerUnavailable, match="no server"):
                await labels()

    with Publisher(one.url) as publisher:
        asyncio.run(run(publisher))
    assert (one.token(), two.token()) == (toy.token(toy.weights(2)), toy.token(toy.weights(3)))


def test_torchrls_engine_follows_a_publishers_servers(pair, nobody):
    from liveweights.adapters.torchrl import Engine

    one, two = pair
    with Publisher(one.url, min_servers=1) as publisher:
        engine = Engine(publisher)
        assert engine.get_dp_size() == 1
        publisher.servers = [*publisher.servers, Server(two.url)]
        engine.update_weights(iter(toy.weights(2).items()))
        publisher.servers = [*publisher.servers, Server(nobody)]
        assert engine.get_dp_size() == 2
        engine.close()
    assert one.token() == two.token() == toy.token(toy.weights(2))


def test_a_request_passes_over_servers_that_are_gone_or_asleep(pair, nobody):
    one, two = pair
    with contextlib.closing(Sampler([nobody, one.url, two.url])) as sampler:
        one.post("/release_memory_occupation").raise_for_status()
        assert [each.versions for each in sampler.generate([[1]] * 3)] == [["two"]] * 3
        two.post("/release_memory_occupation").raise_for_status()
        with pytest.raises(ServerUnavailable) as raised:
            sampler.generate([[1]])
        assert all(url in str(raised.value) for url in (nobody, one.url, two.url))
        assert not sampler._picker.running


def test_updates_keep_their_order_when_a_task_is_cancelled(pair):
    async def run():
        async with Generator(pair[0].url) as generator:
            updates = [asyncio.create_task(generator.update_weights(toy.weights(n), n)) for n in range(2, 6)]
            await asyncio.sleep(0)
            updates[0].cancel()
        assert updates[-1].result().version == "5"

    asyncio.run(run())
    assert pair[0].token() == toy.token(toy.weights(5))


def test_trls_client_gives_up_on_a_server_that_never_comes(nobody):
    with pytest.raises(ServerUnavailable, match=nobody):
        Client(nobody, connection_timeout=0.1)


@pytest.mark.parametrize("prompts", ["text", [], ["text", [1]], [1, 2], [[1.5]], [None]])
def test_what_is_no_list_of_prompts_is_refused(prompts):
    with pytest.raises(UpdateRefused, match="prompts: expected"):
        generate_request(prompts)


@pytest.mark.parametrize(
    ("status", "body", "kind", "message"),
    [
        (400, b'{"error": {"message": "too long"}}', UpdateRefused, "400: too long$"),
        (400, b'{"error": "no such field"}', UpdateRefused, "400: no such field$"),
        (401, b"", ServerUnavailable, "--api-key"),
        (500, b"Internal Server Error", LiveWeightsError, "500: Internal"),
        (503, b'{"message": "asleep"}', ServerUnavailable, "503: asleep$"),
        (200, b"<html>", ServerUnavailable, "Is it an SGLang server"),
    ],
)
def test_a_failure_becomes_a_typed_error_without_the_password(status, body, kind, message):
    request = httpx.Request("POST", "http://user:password@127.0.0.1/generate")
    with pytest.raises(LiveWeightsError, match=message) as raised:
        decoded(httpx.Response(status, content=body, request=request))
    assert type(raised.value) is kind and "password" not in str(raised.value)


def test_no_framework_is_imported_before_it_is_used():
    program = (
        "import sys, liveweights.adapters.trl, liveweights.adapters.generator, liveweights.adapters.colocated;"
        "print(*{'trl', 'torchrl', 'transformers', 'sglang'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""
