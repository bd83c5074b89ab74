"""The generator, the colocated engine, TorchRL's updater and sharded trainers, on real servers."""

import asyncio
import pickle
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from liveweights import Conflict, ServerUnavailable, Store, UpdateRefused
from liveweights.adapters.colocated import ColocatedEngine
from liveweights.adapters.generator import Generator
from tests.gather.ranks import Ranks
from tests.server import sharded
from tests.server.forking import forked_starts
from tests.server.harness import ENVIRONMENT, NORM, PROMPT, Q, logprobs
from tests.waiting import until

GREEDY = {"temperature": 0, "ignore_eos": True}
ENDLESS = 4000


@pytest.fixture(scope="module")
def started(a):
    flags = ["--enable-priority-scheduling", "--disable-priority-preemption", "--max-running-requests=1"]
    with forked_starts():
        engine = ColocatedEngine(a.path, *flags, api_key="key", env=ENVIRONMENT, timeout=900)
    with engine:
        yield engine


@pytest.fixture
def engine(started, a):
    """It runs one request at a time, by priority, and wants a key."""
    started.update_weights(a.tensors, "a", in_flight="abort")
    return started


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as ranks:
        yield ranks


async def requests(generator, count):
    """Wait until the server holds this many."""

    def held():
        return sum(load["num_reqs"] for load in generator._sampler.call("/get_load")) == count

    await asyncio.to_thread(until, held)


def test_a_completion_has_the_servers_tokens_logprobs_and_versions(tp1):
    async def run():
        async with Generator(tp1.url, max_new_tokens=4, **GREEDY) as generator:
            assert await generator.get_version() == "a"
            for prompt, message in (([1, "x"], "token ids"), ([1] * 5000, "context length")):
                with pytest.raises(UpdateRefused, match=message):
                    await generator.generate(prompt)
            return await generator.generate(PROMPT), await generator.generate("hi", n=3, max_new_tokens=2)

    (one,), three = asyncio.run(run())
    assert list(zip(one.token_ids, one.logprobs, strict=True)) == tp1.output(4)
    assert (one.prompt_ids, one.versions, one.finish_reason) == (PROMPT, ["a"] * 4, "length")
    assert [(len(each.prompt_ids), len(each.token_ids)) for each in three] == [(2, 2)] * 3


def test_by_default_running_requests_finish_on_the_old_weights(tp1, b):
    async def run():
        async with Generator(tp1.url, **GREEDY) as generator:
            running = asyncio.create_task(generator.generate(PROMPT, max_new_tokens=ENDLESS))
            await requests(generator, 1)
            update = asyncio.create_task(generator.update_weights(b.model(), "b"))
            await asyncio.to_thread(until, lambda: (tp1.status()["transaction"] or {}).get("seconds", 0) > 1)
            assert (await generator.get_version(), update.done()) == ("a", False)
            tp1.ok("/abort_request", abort_all=True)
            assert (await update).version == await generator.get_version() == "b"
            return await running

    (completion,) = asyncio.run(run())
    assert (set(completion.versions), completion.finish_reason) == ({"a"}, "abort")
    tp1.assert_serves(b)


def test_with_keep_each_token_names_its_version(tp1, b):
    async def run():
        async with Generator(tp1.url, **GREEDY) as generator:
            running = asyncio.create_task(generator.generate(PROMPT, max_new_tokens=ENDLESS))
            await requests(generator, 1)
            await generator.generate(PROMPT, max_new_tokens=2)
            await generator.update_weights(Path(b.path), "b", in_flight="keep")
            await generator.generate(PROMPT, max_new_tokens=2)
            tp1.ok("/abort_request", abort_all=True)
            return await running

    (completion,) = asyncio.run(run())
    old = completion.versions.count("a")
    assert 0 < old < len(completion.token_ids)
    assert completion.versions == ["a"] * old + ["b"] * (len(completion.token_ids) - old)


def test_a_label_names_a_version_in_a_store(tp1, a, b, c, tmp_path):
    for label, version in ((7, b), (8, c)):
        Store(str(tmp_path)).publish(version.tensors, version=label)

    async def run():
        async with Generator(tp1.url) as generator:
            for given, version, label in (((), c, "8"), (("7",), b, "7"), ((8,), c, "8"), ((None, 7), b, "7")):
                await generator.update_weights(*given, store=tmp_path)
                tp1.assert_serves(version, label)
            for given, message in ((("9",), "9"), ((a.tensors, "a"), "both"), ((7, 8), "two versions")):
                with pytest.raises(UpdateRefused, match=message):
                    await generator.update_weights(*given, store=tmp_path)

    asyncio.run(run())


def test_stop_waits_or_aborts_and_leaves_a_callers_publisher_open(tp1):
    async def run(publisher):
        generator = Generator(publisher, **GREEDY)
        short = asyncio.create_task(generator.generate(PROMPT, max_new_tokens=20))
        await asyncio.sleep(0)
        await generator.stop()
        assert len((await short)[0].token_ids) == 20
        with pytest.raises(Conflict, match="stopped"):
            await generator.generate(PROMPT)

        generator = Generator(publisher, **GREEDY)
        endless = asyncio.create_task(generator.generate(PROMPT, max_new_tokens=ENDLESS))
        await requests(generator, 1)
        await generator.stop(abort=True)
        await generator.stop()
        with pytest.raises(asyncio.CancelledError):
            await endless

    with tp1.publisher() as publisher:
        asyncio.run(run(publisher))
        assert publisher.status().version == "a"


def test_a_higher_priority_goes_first(engine):
    async def run():
        async with Generator(engine.url, "key", **GREEDY) as generator:
            first = asyncio.create_task(generator.generate(PROMPT, priority=0, max_new_tokens=ENDLESS))
            await requests(generator, 1)
            order = []

            async def queued(priority):
                await generator.generate(PROMPT, priority=priority, max_new_tokens=20)
                order.append(priority)

            waiting = asyncio.gather(*map(queued, (1, 3, 2)))
            await requests(generator, 4)
            first.cancel()
            await waiting
            return order

    assert asyncio.run(run()) == [3, 2, 1]


def test_torchrls_updater_pushes_to_the_engine(tp1, a, b, c):
    from tensordict import TensorDict
    from torchrl.collectors.llm.weight_update.vllm_v2 import vLLMUpdaterV2
    from torchrl.modules.llm.backends import RLSGLangEngine

    from liveweights.adapters.torchrl import Engine

    engine = Engine(tp1.url, in_flight="retract")
    updater = vLLMUpdaterV2(engine)
    updater.init()
    assert isinstance(engine, RLSGLangEngine)
    assert (updater.get_tp_size(), engine.get_dp_size()) == (1, 1)
    assert f"http://{updater.master_address}:{updater.master_port}" == tp1.url
    assert updater.model_metadata == {name: (tensor.dtype, tensor.shape) for name, tensor in a.tensors.items()}

    updater.push_weights(TensorDict.from_module(b.model()))
    tp1.assert_serves(b, "1")
    # Given a bare model, TorchRL sends its backbone, whose names lack their prefix.
    with pytest.raises(UpdateRefused, match=r"nearest: model\.embed_tokens"):
        updater.push_weights_from_transformers(c.model())
    with pytest.raises(UpdateRefused, match="update_weights"):
        engine.update_weights_from_distributed(Q, torch.bfloat16, (64, 64))
    tp1.assert_serves(b, "1")

    remote = pickle.loads(pickle.dumps(updater))
    remote.push_weights_from_transformers(SimpleNamespace(model=c.model()))
    tp1.assert_serves(c, "2")
    assert engine.generate([PROMPT], max_new_tokens=2, **GREEDY)[0].versions == ["2", "2"]
    engine.close()
    remote.vllm_engine.close()


def test_the_engine_generates_a_batch_in_order_on_what_it_was_sent(engine, tp1, b):
    assert engine.update_weights(b.model().float(), 7).version == "7"
    tp1.publish(b)
    prompts = [PROMPT, PROMPT[:2]]
    found = engine.generate(prompts, n=2, max_new_tokens=3, **GREEDY)
    assert [each.prompt_ids for each in found] == [PROMPT, PROMPT, PROMPT[:2], PROMPT[:2]]
    for each in found:
        tokens, values = zip(*logprobs(tp1.generate(3, each.prompt_ids)), strict=True)
        assert (each.token_ids, each.versions) == (list(tokens), ["7"] * 3)
        assert each.logprobs == pytest.approx(values, abs=0.1)


def test_the_engine_sleeps_for_a_block_and_wakes_even_if_that_raises(engine, a, b):
    with pytest.raises(ZeroDivisionError), engine.asleep():
        assert engine.publisher.status().memory["weights"] == "released"
        raise ZeroDivisionError
    assert engine.publisher.verify(a.tensors) == []
    with engine.asleep(keep_weights=False):
        pass
    with pytest.raises(ServerUnavailable, match="503"):
        engine.generate([PROMPT])
    engine.update_weights(b.tensors, "b")
    assert engine.generate([PROMPT], max_new_tokens=1)[0].versions == ["b"]


def test_two_ranks_with_fsdp2_and_lora_serve_the_merged_values(ranks, tp1):
    (first, merged), (second, _) = ranks.run(sharded.publish, tp1.url)
    assert first == second and first.version == "merged"
    with tp1.publisher() as publisher:
        assert publisher.verify(merged) == []
        assert {Q, "lm_head.weight"} <= set(publisher.verify(sharded.base()))


def test_a_server_that_dies_raises_on_both_ranks_and_restarts_on_the_last_version(ranks, engine, b):
    model = b.model()
    engine.update_weights(model, "b")
    last = b.tensors | {NORM: b.tensors[NORM] * 2}
    receipt = engine.update_weights({NORM: last[NORM].float()}, "last", partial=True)
    before = engine.generate([PROMPT], max_new_tokens=3, **GREEDY)
    # The trainer moves on, and neither that nor a refused update is the last version.
    model.model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(UpdateRefused, match=NORM):
        engine.update_weights(model, "refused")

    pids = engine.process.pids()
    first, second = ranks.run(sharded.publish_while_the_server_dies, engine.url, "key", pids)
    assert first == second and first[0] is ServerUnavailable
    with pytest.raises(ServerUnavailable, match=rf"(?s)ended with status -{signal.SIGKILL}.*log ends"):
        engine.generate([PROMPT])

    with forked_starts():
        engine.restart()
    assert engine.publisher.status().digest == receipt.digest
    assert engine.publisher.verify(last) == []
    assert engine.generate([PROMPT], max_new_tokens=3, **GREEDY) == before
