"""Real Megatron-Core models on four gloo ranks, against mbridge's export and Megatron's own forward pass."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM

from liveweights.errors import UpdateRefused
from liveweights.gather.megatron import with_config
from tests.megatron import cases
from tests.megatron.models import PROMPT, Layout, hf_config
from tests.megatron.ranks import MegatronRanks

GRID = Layout(tp=2, pp=2)
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def ranks():
    with MegatronRanks() as ranks:
        yield ranks


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    assert [name for name in expected if not np.array_equal(found[name], expected[name])] == []


def case(family, layout, *, slow=True, has_export=True, settings=None, **fields):
    name = "-".join([family, str(layout), *fields, *(settings or ())])
    return pytest.param(family, fields, layout, has_export, settings or {}, id=name, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    ("family", "fields", "layout", "has_export", "settings"),
    [
        case("qwen3", GRID._replace(chunks=2), num_hidden_layers=4, slow=False),
        case("qwen3_moe", Layout(tp=2, ep=2, etp=2), slow=False),
        case("llama", GRID, slow=False),
        case("llama", GRID, settings={"te_names": False}, slow=False),
        case("llama", Layout(vocabulary=300)),
        case("llama", GRID, attention_bias=True, mlp_bias=True, has_export=False),
        # More ranks than KV heads, and the last rank's part of the vocabulary is all padding.
        case("qwen3", Layout(tp=4, vocabulary=512), num_attention_heads=8),
        case("qwen3", Layout(pp=2), num_hidden_layers=3, settings={"num_layers_in_first_pipeline_stage": 1}),
        case("qwen3_moe", Layout(pp=2, chunks=2, ep=2), num_hidden_layers=4, settings={"te_names": False}),
        case("qwen3_moe", Layout(tp=2, ep=4, etp=1), num_experts=8),
        # mbridge takes it that there is expert TP only where there is TP.
        case("qwen3_moe", Layout(ep=2, etp=2), has_export=False),
    ],
)
def test_the_gathered_weights_are_the_model(ranks, tmp_path, family, fields, layout, has_export, settings):
    config = hf_config(family, **fields)
    results = ranks.run(cases.three_accounts, config, layout, has_export, settings)
    gathered, logits, exported = results[-1]
    if has_export:
        assert_same(gathered, exported)
    config.save_pretrained(tmp_path)
    save_file(gathered, tmp_path / "model.safetensors")
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        expected = model(torch.tensor([PROMPT])).logits[0]
    torch.testing.assert_close(expected, torch.from_numpy(logits[:, : config.vocab_size]), atol=1e-4, rtol=0)


def test_wrappers_are_looked_through(ranks):
    assert_same(*ranks.run(cases.wrapped, hf_config("llama"), GRID)[0])


def test_a_tensor_with_no_checkpoint_name_keeps_megatrons(ranks):
    kept, dropped = (ranks.run(cases.with_value_head, hf_config("llama"), GRID, keep)[0] for keep in (True, False))
    assert set(kept) - set(dropped) == {"value_head.weight"}


@pytest.mark.parametrize(
    ("claimed", "settings", "kind", "words"),
    [
        (None, {}, "type", "Pass `config=`"),
        ({"model_type": "gemma2"}, {}, "config", "bridge's export iterator"),
        ({"num_key_value_heads": 4}, {}, "config", "num_query_groups=2"),
        ({"num_hidden_layers": 3}, {}, "config", "num_layers=2"),
        ({"vocab_size": 400}, {}, "shape", "a vocabulary of 400"),
        ({"vocab_size": None}, {}, "config", "vocab_size"),
        ({"model_type": "llama"}, {"rotary_interleaved": True}, "config", "rotary_interleaved=True"),
        ({"model_type": "llama"}, {"layernorm_epsilon": 0.1}, "config", "rms_norm_eps=0.1"),
        ({"hidden_act": "gelu"}, {}, "config", "hidden_act=silu"),
        ({"rope_parameters": {"rope_theta": 123.0, "rope_type": "llama3"}}, {}, "config", "the config has 123.0"),
    ],
)
def test_a_model_that_is_not_the_configs_is_refused(ranks, claimed, settings, kind, words):
    for found, message in ranks.run(cases.refusal, hf_config("llama"), GRID, claimed, settings):
        assert found == kind and words in message


def test_one_stages_refusal_reaches_every_rank(ranks):
    for kind, message in ranks.run(cases.refusal_on_one_rank, hf_config("llama"), GRID):
        assert kind == "sharding" and "linear_fc2.weight is a Float8Tensor" in message


@pytest.mark.parametrize(
    ("parameter", "name"), [("output_layer.weight", EMBEDDING), ("decoder.final_layernorm.weight", "model.norm.weight")]
)
def test_copies_that_have_drifted_apart_are_refused(ranks, parameter, name):
    for _, message in ranks.run(cases.drifted, hf_config("qwen3"), GRID, parameter):
        assert name in message


def test_an_export_gives_what_the_chunks_give(ranks):
    """mbridge gives this model's tied embedding twice."""
    assert_same(*ranks.run(cases.through_export, hf_config("qwen3"), GRID)[-1])


def test_an_export_with_two_different_embeddings_is_refused(ranks):
    for _, message in ranks.run(cases.drifted_export, hf_config("qwen3"), GRID):
        assert EMBEDDING in message


@pytest.mark.parametrize(("after", "state"), [(0, "untouched"), (2, "drained")])
def test_a_refused_export_leaves_no_rank_in_a_collective(ranks, after, state):
    assert ranks.run(cases.export_refused, hf_config("llama"), GRID, after) == [(("request", "No."), state)] * 4


def test_an_export_may_yield_on_rank_0_only(ranks):
    assert ranks.run(cases.export_on_rank_0_only, None)[0] == (None, ["w0", "w1", "w2", "end"])


def test_an_export_that_fails_on_another_rank_does_not_end_cleanly(ranks):
    assert ranks.run(cases.export_on_rank_0_only, 2) == [(("request", "The bridge broke."), [])] * 4


@pytest.mark.slow
def test_a_bridges_collective_has_the_deadline(ranks):
    for error, seconds in ranks.run(cases.export_left_by_a_rank):
        assert error == ("request", "The bridge broke.") and seconds < 60


@pytest.mark.parametrize(
    ("weights", "config"), [({}, {}), ([], {}), (torch.nn.Linear(1, 1), {}), ("folder", {}), (iter([]), "a/path")]
)
def test_a_config_goes_only_with_megatrons_weights(weights, config):
    with pytest.raises(UpdateRefused, match="config"):
        with_config(weights, config)
