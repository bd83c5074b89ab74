"""Real SGLang servers as actors on the local Ray that a fleet starts."""

import asyncio
import os
import signal

import psutil
import pytest

from liveweights.adapters.generator import Generator
from liveweights.fleet import Fleet
from tests.server.harness import PROMPT
from tests.waiting import until

GREEDY = {"max_new_tokens": 3, "temperature": 0, "ignore_eos": True}


@pytest.mark.slow
def test_a_fleet_serves_scales_and_outlives_an_actor(a, b, c):
    from liveweights.adapters.torchrl import Engine

    options = {"resources": {"CPU": 0.5}, "env": {"OMP_NUM_THREADS": "1"}, "api_key": "secret", "timeout": 900}
    prompts = [PROMPT[:length] for length in range(3, 8)]
    with Fleet(a.path, "--weight-version=a", size=2, silence=600, **options) as fleet:
        on_a = fleet.generate(prompts, n=2, **GREEDY)
        assert [each.prompt_ids for each in on_a] == [prompt for prompt in prompts for _ in range(2)]
        assert [member.requests for member in fleet.members()] == [1, 1]
        fleet.publish(b.model(), "b")
        (on_b,) = fleet.generate(prompts[:1], max_lag=0, **GREEDY)
        assert on_b.versions == ["b"] * 3 and on_b.logprobs != on_a[0].logprobs

        lost = fleet.members()[0].place
        processes = _tree(lost.server_pid)
        os.kill(lost.actor_pid, signal.SIGKILL)
        assert {each.versions[0] for each in fleet.generate(prompts, **GREEDY)} == {"b"}
        until(lambda: not any(map(_is_running, processes)))
        engine = Engine(fleet)
        engine.update_weights(iter(c.tensors.items()))

        until(lambda: [(each.restarts, each.lag) for each in fleet.members()] == [(1, 0), (0, 0)], 900)
        assert len(fleet.servers) == 2 and fleet.verify(c.tensors) == []
        restarted, survivor = engine.generate([PROMPT, PROMPT], **GREEDY)
        assert restarted == survivor and restarted.versions == ["1"] * 3
        engine.close()

        processes = [each for member in fleet.members() for each in _tree(member.place.server_pid)]
        fleet.scale(1)
        assert fleet.members()[0].restarts == 1

        async def use():
            generator = Generator(fleet, **GREEDY)
            await generator.update_weights(b.tensors, "again")
            (completion,) = await generator.generate(prompts[0])
            await generator.stop()
            return completion

        again = asyncio.run(use())
        assert (again.versions, again.token_ids) == (["again"] * 3, on_b.token_ids)
    until(lambda: not any(map(_is_running, processes)))


def _tree(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def _is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
