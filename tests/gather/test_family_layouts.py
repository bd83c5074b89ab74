"""Each form that a trainer has of each family, against the tensors of a checkpoint in the published layout."""

import pytest
import torch
import transformers

from liveweights.core.tensors import Spec
from liveweights.errors import UpdateRefused
from tests import families
from tests.gather.test_layout import sent, served
from tests.gather.wrappers import assert_same

FUSED = ["Qwen3_5MoeForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration"]
EXPERTS = "model.language_model.layers.0.mlp.experts"


@pytest.mark.parametrize("architecture", [*FUSED, "Gemma3ForConditionalGeneration", "GptOssForCausalLM"])
def test_every_form_gives_the_published_layout(architecture, tmp_path):
    model = families.build(architecture, 0)
    expected, manifest = served(published := families.save(model, tmp_path / "published"))
    model.save_pretrained(saved := tmp_path / "saved")
    loaded = getattr(transformers, architecture).from_pretrained(published)
    state = dict(model.state_dict())
    if model.config.tie_word_embeddings:
        del state["lm_head.weight"]
    for weights in (model, loaded, state, iter(state.items()), saved, published):
        assert_same(sent(weights, manifest), expected)


@pytest.fixture(scope="module", params=FUSED)
def one_by_one(request, tmp_path_factory):
    """A layer's experts as linear layers would hold them, the same in the checkpoint, and its manifest."""
    model = families.build(request.param, 0)
    tensors, manifest = served(families.save(model, tmp_path_factory.mktemp("fused")))
    state, parts = model.state_dict(), {}
    for expert, (both, down) in enumerate(
        zip(*(state[f"{EXPERTS}.{n}_proj"] for n in ("gate_up", "down")), strict=True)
    ):
        for name, matrix in zip(("gate", "up", "down"), (*both.chunk(2), down), strict=True):
            parts[f"{EXPERTS}.{expert}.{name}_proj.weight"] = matrix
    return parts, {name: tensor for name, tensor in tensors.items() if name.startswith(EXPERTS)}, manifest


@pytest.mark.parametrize("seed", range(3))
def test_experts_may_come_in_any_order_from_one_buffer(one_by_one, seed):
    def shuffled():
        for index in torch.randperm(len(parts), generator=torch.Generator().manual_seed(seed)):
            name = list(parts)[index]
            yield name, (buffer := parts[name].clone())
            buffer.zero_()

    parts, expected, manifest = one_by_one
    assert_same(sent(shuffled(), manifest), expected)


@pytest.mark.parametrize("fault", ["missing", "shape", "index"])
def test_experts_that_make_no_whole_tensor_are_refused_by_name(one_by_one, fault):
    parts, _, manifest = one_by_one
    parts, name = dict(parts), f"{EXPERTS}.3.down_proj.weight"
    last = parts.pop(name)
    parts |= {"missing": {}, "shape": {name: last.T}, "index": {name.replace(".3.", ".4."): last}}[fault]
    with pytest.raises(UpdateRefused, match=rf"Not in the model: {EXPERTS}\.\d\.down_proj"):
        manifest.check({name: Spec.of(tensor) for name, tensor in sent(parts, manifest).items()})


def test_experts_in_both_layouts_are_refused(one_by_one):
    parts, fused, manifest = one_by_one
    with pytest.raises(UpdateRefused, match="given twice"):
        sent(parts | fused, manifest)


def test_a_manifest_splits_fused_experts_as_save_pretrained_does(tmp_path):
    model = families.build("Qwen3MoeForCausalLM", 0, num_experts=12)
    expected, manifest = served(families.save(model, tmp_path))
    state = model.state_dict()
    manifest.check({name: Spec.of(tensor) for name, tensor in state.items()})
    manifest.check_complete(state)
    assert_same(dict(part for name, tensor in state.items() for part in manifest.split(name, tensor)), expected)
