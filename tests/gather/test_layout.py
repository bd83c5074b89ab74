"""State dicts in memory's layout, against the files that transformers writes."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from liveweights.core.manifest import Manifest
from liveweights.core.tensors import Spec
from liveweights.errors import UpdateRefused
from liveweights.gather import gather, in_checkpoint_layout, layout
from tests.gather.wrappers import assert_same, collect
from tests.models import COMMON, make_model

TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
FUSED = "model.layers.0.mlp.experts.gate_up_proj"


def built(cls, **config):
    torch.manual_seed(0)
    return getattr(transformers, cls)(getattr(transformers, cls).config_class(**config))


MODELS = {
    "qwen3_moe": lambda: make_model("qwen3_moe", 0),
    "deepseek_v3": lambda: make_model("deepseek_v3", 0),
    "mixtral": lambda: built("MixtralForCausalLM", **COMMON, num_local_experts=12),
    "llava": lambda: built("LlavaForConditionalGeneration", text_config=dict(COMMON), vision_config=dict(TOWER)),
    "qwen2_vl": lambda: built(
        "Qwen2VLForConditionalGeneration",
        text_config=dict(COMMON),
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2},
    ),
}


def served(folder):
    """The tensors of a checkpoint, and the manifest of a server that started on it."""
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    return tensors, Manifest(specs={name: Spec.of(tensor) for name, tensor in tensors.items()}, config=config)


def sent(weights, manifest):
    return gather(weights, lambda specs, stream: collect(*in_checkpoint_layout(manifest, specs, stream)))


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    model = make_model("qwen3_moe", 0)
    model.save_pretrained(folder := tmp_path_factory.mktemp("moe"))
    return model, *served(folder)


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_state_dict_gives_what_save_pretrained_writes(make, tmp_path):
    (model := make()).save_pretrained(tmp_path)
    expected, manifest = served(tmp_path)
    state = model.state_dict()
    assert state.keys() != expected.keys()
    for weights in (state, list(state.items()), iter(state.items()), model, expected):
        assert_same(sent(weights, manifest), expected)
    parameters = {name: tensor for name, tensor in expected.items() if "e_score_correction_bias" not in name}
    assert_same(sent(model.named_parameters(), manifest), parameters)


def test_a_checkpoint_with_the_prefixes_of_transformers_4(tmp_path):
    MODELS["llava"]().save_pretrained(tmp_path)
    old = {n.replace("vision_tower.", "vision_tower.vision_model."): t.clone() for n, t in served(tmp_path)[0].items()}
    save_file(old, tmp_path / "model.safetensors")
    model = transformers.LlavaForConditionalGeneration.from_pretrained(tmp_path)
    assert_same(sent(model.state_dict(), served(tmp_path)[1]), old)


def test_a_part_in_another_dtype(moe):
    model, tensors, manifest = moe
    expected = {n: t.float() for n, t in tensors.items() if ".0.mlp.experts." in n and "down_proj" not in n}
    assert_same(sent({FUSED: model.state_dict()[FUSED].float()}, manifest), expected)


def test_what_fits_builds_no_model(moe, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "_layout_of", lambda _: pytest.fail("built"))
    model, tensors, manifest = moe
    assert gather(tensors, lambda *given: in_checkpoint_layout(manifest, *given) == given)
    assert_same(sent(iter(tensors.items()), manifest), tensors)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_same(sent(model.state_dict(), served(tmp_path)[1]), dict(model.state_dict()))


@pytest.mark.parametrize("config", [{}, {"architectures": ["Unknown"]}, {"architectures": ["logging"]}, None])
def test_what_cannot_be_converted_keeps_its_name_for_the_refusal(moe, config):
    model, _, manifest = moe
    fused = model.state_dict()[FUSED]
    weights, manifest = (
        ({FUSED: fused[1:]}, manifest) if config is None else ({FUSED: fused}, replace(manifest, config=config))
    )
    assert_same(sent(weights, manifest), weights)


def test_a_tensor_in_both_layouts_is_refused(moe):
    model, tensors, manifest = moe
    with pytest.raises(UpdateRefused, match="given twice"):
        sent(tensors | {FUSED: model.state_dict()[FUSED]}, manifest)


@pytest.fixture
def unusual(monkeypatch, tmp_path):
    """A family whose checkpoint joins two tensors, and transposes a square one under its own name."""
    from transformers import conversion_mapping
    from transformers.core_model_loading import Chunk, Transpose, WeightConverter

    def rules(*_, **__):
        return [
            WeightConverter("mlp.w12.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], [Chunk(dim=0)]),
            WeightConverter("o_proj.weight", "o_proj.weight", [Transpose()]),
        ]

    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", rules)
    (model := make_model("llama", 0)).save_pretrained(tmp_path)
    return model.state_dict(), *served(tmp_path)


def test_conversions_that_join_tensors_or_keep_name_and_shape(unusual):
    def reusing_memory():
        for name in sorted(state, key=lambda name: "mlp" not in name):
            yield name, (buffer := state[name].clone())
            buffer.zero_()

    state, expected, manifest = unusual
    name = "model.layers.0.self_attn.o_proj.weight"
    assert torch.equal(expected[name], state[name].T)
    assert_same(sent(state, manifest), expected)
    assert_same(sent(reusing_memory(), manifest), expected)
    with pytest.raises(UpdateRefused, match=f"{name} was sent as it is"):
        sent(iter(state.items()), manifest)
