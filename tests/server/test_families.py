"""The table of docs/models.md. Each case measures its row on a real server, prints it, and finds it in that page.

The oracles are stock SGLang after a cold start on the same checkpoint, and transformers in float32.
"""

import contextlib
import copy
import functools
import itertools
import os
import re
import sys
import uuid
from typing import NamedTuple

import psutil
import pytest
import torch
from safetensors.torch import load_file

from liveweights import UpdateRefused
from tests import families
from tests.server.harness import JOURNAL, PROMPT, ROOT, STOCK, Server, logprobs
from tests.server.senders import transaction
from tests.server.stock import accepted, refused

TOLERANCE = 0.05
"""In nats. Another seed's model is off by more than 1."""
LLAMA, GLM, QWEN3_MOE = "LlamaForCausalLM", "Glm4MoeForCausalLM", "Qwen3MoeForCausalLM"
DEEPSEEK = "DeepseekV3ForCausalLM"
DRAFTING = ("--speculative-num-steps=2", "--speculative-eagle-topk=1", "--speculative-num-draft-tokens=3")
TP2, EP2 = ("--tp-size=2",), ("--tp-size=2", "--ep-size=2")
TOWERS = ("model.visual.", "vision_tower.")
DP_ATTENTION = "--attn-dp-size=2"


class Case(NamedTuple):
    family: str
    architecture: str
    flags: tuple[str, ...] = ()


CASES = {
    "llama": Case("Llama", LLAMA),
    "qwen2.5": Case("Qwen2.5", "Qwen2ForCausalLM", TP2),
    "qwen3": Case("Qwen3", "Qwen3ForCausalLM"),
    "qwen3-moe": Case("Qwen3-MoE", QWEN3_MOE),
    "qwen3-moe-ep": Case("Qwen3-MoE", QWEN3_MOE, EP2),
    "qwen3.5": Case("Qwen3.5", "Qwen3_5ForConditionalGeneration"),
    "qwen3.5-moe": Case("Qwen3.5-MoE", "Qwen3_5MoeForConditionalGeneration", EP2),
    "qwen3-vl": Case("Qwen3-VL", "Qwen3VLForConditionalGeneration"),
    "qwen3-vl-moe": Case("Qwen3-VL-MoE", "Qwen3VLMoeForConditionalGeneration"),
    "glm-4-moe": Case("GLM-4-MoE", GLM),
    "gpt-oss": Case("gpt-oss", "GptOssForCausalLM", TP2),
    "gemma3": Case("Gemma 3", "Gemma3ForCausalLM"),
    "gemma3-vision": Case("Gemma 3 with vision", "Gemma3ForConditionalGeneration"),
    "deepseek-v3": Case("DeepSeek-V3", DEEPSEEK),
    "deepseek-v3-dp": Case("DeepSeek-V3", DEEPSEEK, (*EP2, DP_ATTENTION)),
}
MTP = Case("GLM-4-MoE and its MTP layer", GLM, ("--speculative-algorithm=NEXTN",))
EAGLE = Case("Llama and an EAGLE draft", LLAMA, ("--speculative-algorithm=EAGLE",))
QUICK = {"qwen3.5"}


class Weights:
    """One seed of a family: the trainer's module, a checkpoint as it is published, and one as the trainer saves it."""

    def __init__(self, case, seed, folder, more=None):
        self.case, self.label, self.module = case, f"seed-{seed}", families.build(case.architecture, seed)
        self.path, self.saved = str(families.save(self.module, folder / self.label, more)), folder / f"saved-{seed}"
        self.module.save_pretrained(self.saved)

    @property
    def has_tower(self):
        return hasattr(self.module.config, "vision_config")

    @property
    def has_experts(self):
        return any(".experts." in name for name in self.module.state_dict())

    @property
    def tensors(self):
        return load_file(f"{self.path}/model.safetensors")

    @property
    def forms(self):
        return {"module": self.module, "state dict": self.module.state_dict(), "folder": self.saved}

    def serve(self, *flags, env=None):
        flags = (*self.case.flags, *flags, "--skip-server-warmup")
        if DP_ATTENTION in flags:
            flags += (f"--dist-init-addr=127.0.0.1:{first_of_free_ports()}",)
        # For gpt-oss, SGLang would download a vocabulary.
        return Server(self, *flags, env={"TIKTOKEN_ENCODINGS_BASE": self.path, **(env or {})})

    def assert_gives(self, output, prompt=PROMPT):
        tokens, found = zip(*output, strict=True)
        with torch.no_grad():
            logits = copy.deepcopy(self.module).float()(torch.tensor([[*prompt, *tokens]])).logits
        rows = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        for expected in (rows[range(len(tokens)), tokens], rows.amax(-1)):
            # In bfloat16, a router that is undecided may give one token another expert.
            *others, worst = sorted((torch.tensor(found) - expected).abs().tolist())
            assert max(others) < TOLERANCE and worst < (10 if self.has_experts else 1) * TOLERANCE, (found, expected)


_turns = itertools.count(os.getpid())


def first_of_free_ports(count=16):
    """DP attention takes a run of ports. By default it is near the server's own, where the kernel hands out others."""
    used = {connection.laddr.port for connection in psutil.net_connections()}
    starts = range(20000, 22000, count)  # SGLang picks ports of its own from 22000 up.
    candidates = (starts[turn % len(starts)] for turn in itertools.islice(_turns, len(starts)))
    return next(start for start in candidates if used.isdisjoint(range(start, start + count)))


@contextlib.contextmanager
def started(stock, server):
    """Both servers load at once."""
    try:
        with stock, server, server.publisher() as publisher:
            yield stock, server, publisher
    finally:
        server.process.stop()
        sys.stderr.writelines(line for line in server.process.log().splitlines(True) if "HTTP/1.1" not in line)


def memory(server, selector="all"):
    """SGLang's own checksum of each tensor on each rank."""
    return [rank["checksums"] for rank in server.ok("/weights_checker", action="checksum", selector=selector)["ranks"]]


def only_in_the_draft(server):
    """Its embedding and head are the target's."""
    (draft,) = memory(server, "draft")
    return {name: value for name, value in draft.items() if not name.endswith(("embed_tokens.weight", "head.weight"))}


class Near(float):
    """Under DP attention, rounding differs from one request to the next."""

    def __eq__(self, other):
        return abs(self - other) < TOLERANCE


def state(server):
    """With the output, which also shows derived tensors that the checksums miss."""
    ranks, kind = (range(2), Near) if DP_ATTENTION in server.start.case.flags else ([None], float)
    answers = (server.generate(extra_key=uuid.uuid4().hex, routed_dp_rank=rank) for rank in ranks)
    return memory(server), *([(token, kind(logprob)) for token, logprob in logprobs(each)] for each in answers)


def assert_updates(publisher, weights, observe, expected, **options):
    """Publishing gives `expected`, `verify` tells the two versions apart, and `rollback` gives the first again."""
    before = observe()
    assert before != expected and publisher.verify(weights, **options) != []
    publisher.publish(weights, **options)
    assert observe() == expected
    assert publisher.verify(weights, **options) == []
    publisher.rollback()
    assert observe() == before
    assert publisher.verify(weights, **options) != []


def send_a_step(server, weights):
    """The receipt of an update to `weights` from a model that differs in a hundredth of each tensor."""
    earlier = copy.deepcopy(weights.module)
    for tensor in earlier.state_dict().values():
        tensor.view(-1)[::100] += 0.25
    with server.publisher(delta=True) as publisher:
        whole = publisher.publish(earlier)
        step = publisher.publish(weights.module)
    assert not step.delta or step.bytes_sent < whole.bytes_sent / 4
    return step


def table():
    lines = (ROOT / "docs/models.md").read_text().splitlines()
    return [line for line in lines if line.startswith("| ") and "`" in line and " nats" in line]


def heading(case):
    return f"| {case.family} | `{case.architecture}` | {' '.join(f'`{flag}`' for flag in case.flags) or 'none'} |"


def assert_documented(case, weights, step):
    compared = f"within {TOLERANCE} nats{', on text' * weights.has_tower}"
    print(row := f"{heading(case)} {'yes' if step.delta else 'no'} | {compared} |")
    assert row in table()


def test_the_page_has_a_row_for_each_case_and_no_other():
    headings = [heading(case) for case in (*CASES.values(), MTP, EAGLE)]
    assert [row[: len(start)] for row, start in zip(table(), headings, strict=True)] == headings


def assert_takes_fused_experts(server, new, cold, folder):
    """By stock's routes, where the checkpoint has them one by one."""
    tensors, before = new.module.state_dict(), state(server)
    name = "model.layers.1.mlp.experts.gate_up_proj"
    refused(server.send_tensors({name: tensors[name].mT}), name, f"expected shape {tuple(tensors[name].shape)}")
    with transaction(server.url):
        accepted(server.send_tensors(tensors))
    assert state(server) == cold != before
    server.ok("/rollback_weights")
    new.module.save_pretrained(folder, save_original_format=False)
    server.ok("/update_weights_from_disk", model_path=str(folder))
    assert state(server) == cold
    server.ok("/rollback_weights")
    assert state(server) == before


def assert_tower_may_be_frozen(server, publisher, old, new, cold):
    """The server holds `new` before and after."""
    frozen = [prefix for prefix in TOWERS if any(name.startswith(prefix) for name in new.tensors)]
    old_text, text = (
        {name: tensor for name, tensor in each.module.state_dict().items() if not re.search("visual|vision_t", name)}
        for each in (old, new)
    )
    with pytest.raises(UpdateRefused, match=f"missing: {frozen[0]}"):
        publisher.publish(old_text)
    with pytest.raises(UpdateRefused, match=r"missing: \S*model\.norm\.weight"):
        publisher.publish({n: t for n, t in old_text.items() if not n.endswith("model.norm.weight")}, frozen=frozen)
    assert state(server) == cold

    publisher.publish(old_text, frozen=frozen)
    old.assert_gives(server.output())
    assert publisher.verify(old_text, frozen=frozen) == [] != publisher.verify(old.module)
    publisher.publish(text, frozen=frozen)
    assert state(server) == cold


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in CASES])
def test_family(name, tmp_path):
    old, new = (Weights(CASES[name], seed, tmp_path) for seed in (0, 1))
    with started(new.serve(env=STOCK), old.serve()) as (stock, server, publisher):
        cold = state(stock)
        for output in cold[1:]:
            new.assert_gives(output)
        old.assert_gives(server.output())
        for weights in new.forms.values():
            assert_updates(publisher, weights, lambda: state(server), cold)
        if name in ("qwen3-moe-ep", "glm-4-moe", "deepseek-v3"):
            assert_takes_fused_experts(server, new, cold, tmp_path / "fused")

        # Neither keys and values nor a recurrent state may be reused across the update.
        longer = [*PROMPT, *(token for token, _ in logprobs(server.generate()))]
        server.ok("/update_weights_from_disk", model_path=new.path)
        assert state(server) == cold
        new.assert_gives(logprobs(server.generate(2, longer)), longer)
        if new.has_tower:
            assert_tower_may_be_frozen(server, publisher, old, new, cold)

        step = send_a_step(server, new)
        assert state(server) == cold
        assert publisher.verify(new.path) == []
    assert_documented(CASES[name], new, step)


@pytest.mark.slow
def test_an_mtp_layer_comes_with_its_checkpoint_and_stays_when_a_trainer_lacks_it(tmp_path):
    old, new = (Weights(MTP, seed, tmp_path, families.mtp_layer(GLM, seed)) for seed in (0, 1))
    with started(new.serve(*DRAFTING, env=STOCK), old.serve(*DRAFTING, env=JOURNAL)) as (stock, server, publisher):
        cold, output = memory(stock), server.pool.submit(stock.output, 3)
        own = only_in_the_draft(server)
        for weights in new.forms.values():
            assert_updates(publisher, weights, lambda: memory(server), [cold[0] | own])
        assert_updates(publisher, new.path, lambda: memory(server), cold)
        server.ok("/update_weights_from_disk", model_path=new.path)
        step = send_a_step(server, new)
        assert (memory(server), server.output(3)) == (cold, output.result())
    new.assert_gives(output.result())
    assert_documented(MTP, new, step)


@pytest.mark.slow
def test_an_eagle_draft_is_a_model_of_its_own_that_shares_the_embedding_and_head(tmp_path):
    old, new = (Weights(EAGLE, seed, tmp_path) for seed in (0, 1))
    _, draft = (families.eagle_draft(seed, tmp_path / f"draft-{seed}") for seed in (0, 1))
    path = f"--speculative-draft-model-path={tmp_path}/draft"
    servers = new.serve(*DRAFTING, f"{path}-1", env=STOCK), old.serve(*DRAFTING, f"{path}-0")
    with started(*servers) as (stock, server, publisher):
        cold, output = memory(stock), server.pool.submit(stock.output, 3)
        observe = functools.partial(memory, server)
        own = only_in_the_draft(server)
        for weights in new.forms.values():
            assert_updates(publisher, weights, observe, [cold[0] | own])
        step = send_a_step(server, new)
        for weights in (draft, draft.state_dict(), tmp_path / "draft-1"):
            assert_updates(publisher, weights, observe, cold, role="draft")
        publisher.publish(draft, role="draft")
        assert server.output(3) == output.result()
    new.assert_gives(output.result())
    assert_documented(EAGLE, new, step)
