"""From Megatron-Core on four gloo ranks to a real server, which must then compute what Megatron computes."""

import pytest
import torch

from tests.megatron import cases
from tests.megatron.models import PROMPT, Layout, hf_config
from tests.megatron.ranks import MegatronRanks
from tests.server.harness import Server

pytestmark = pytest.mark.slow

MODELS = {
    "llama": (Layout(tp=2, pp=2), ["--tp-size=2"]),
    "qwen3": (Layout(tp=2, pp=2), []),
    "qwen3_moe": (Layout(tp=2, ep=2, etp=2), ["--tp-size=2", "--ep-size=2"]),
}
WAYS = [
    ("direct", "chunks"),
    ("nixl", "chunks"),
    ("broadcast", "chunks"),
    ("auto", "export"),
    ("auto", "async"),
]


@pytest.fixture(scope="module")
def ranks():
    with MegatronRanks() as ranks:
        yield ranks


@pytest.fixture(scope="module", params=MODELS)
def served(request, make_version):
    """In float32, so that no rounding sends a token to another expert than Megatron does."""
    family, environment = request.param, {"UCX_NET_DEVICES": "lo", "LIVEWEIGHTS_TIMEOUT": "120"}
    layout, flags = MODELS[family]
    with Server(make_version("start", family, 0), *flags, "--dtype=float32", env=environment) as server:
        yield server, hf_config(family), layout


@pytest.mark.parametrize(("transport", "how"), WAYS)
def test_the_server_computes_what_megatron_does(ranks, served, transport, how):
    (server, config, layout), seed = served, 1 + WAYS.index((transport, how))
    receipt, before, after, logits = ranks.run(cases.publish, server.url, config, layout, seed, transport, how)[-1]
    assert "model.layers.1.self_attn.k_proj.weight" in before and after == []
    if transport in ("direct", "nixl"):
        assert len(receipt.sent_by_rank) == 4 and all(receipt.sent_by_rank)
    answer = server.generate(1, PROMPT, logprob_start_len=0)["meta_info"]
    found = torch.tensor([logprob for logprob, _, _ in answer["input_token_logprobs"][1:]])
    expected = torch.from_numpy(logits[:-1, : config.vocab_size]).log_softmax(-1)[range(len(found)), PROMPT[1:]]
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert answer["weight_version"] == str(seed)
