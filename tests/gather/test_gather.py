"""Inputs that need no other rank."""

import subprocess
import sys

import pytest
import torch

from liveweights.errors import UpdateRefused
from liveweights.gather import Replicated, gather
from tests.gather.wrappers import assert_same, checkpointed, collect, gathered, saved
from tests.models import FAMILIES, make_model

ONE = torch.ones(2)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_module_gives_what_save_pretrained_writes(family, tmp_path):
    model = make_model(family, 0)
    assert_same(gathered(model), saved(model))
    model.save_pretrained(tmp_path)
    assert_same(gathered(tmp_path), saved(model))
    loaded = type(model).from_pretrained(tmp_path)
    assert_same(gathered(loaded), saved(loaded))


def test_a_model_from_a_fused_checkpoint_stays_fused(tmp_path):
    model = make_model("qwen3_moe", 0)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_same(gathered(type(model).from_pretrained(tmp_path)), dict(model.state_dict()))


def test_conversions_that_rename_and_that_join_tensors():
    from transformers.core_model_loading import Chunk, Transpose, WeightConverter, WeightRenaming

    model = make_model("llama", 0)
    model._weight_conversions = [
        WeightRenaming("attention.out", "self_attn.o_proj"),
        WeightConverter("mlp.w12.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], [Chunk(dim=0)]),
        WeightConverter("mlp.w3.weight", "mlp.down_proj.weight", [Transpose()]),
    ]
    found = gathered(model)
    assert {"model.layers.1.mlp.w12.weight", "model.layers.1.attention.out.weight"} <= found.keys()
    assert_same(found, saved(model))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_wrappers_leave_no_trace(family):
    model = make_model(family, 0)
    expected = saved(model)
    model.model.layers[0].mlp = torch.compile(model.model.layers[0].mlp)
    wrapped = torch.compile(torch.nn.DataParallel(checkpointed(model)))
    assert_same(gathered(Replicated(wrapped)), expected)
    if family == "qwen3":
        assert_same(gathered(wrapped.state_dict()), expected)
        assert_same(gathered(wrapped.named_parameters()), expected)


def test_a_value_head_is_filtered_and_its_model_renamed():
    model = make_model("qwen3_moe", 0)
    outer = torch.nn.ModuleDict({"policy": model, "v_head": torch.nn.Linear(64, 1)})
    found = gathered(outer, keep=lambda name: "v_head" not in name, rename=lambda name: name.removeprefix("policy."))
    assert_same(found, saved(model))


def test_a_stream_has_the_config_of_its_one_model_or_folder(tmp_path):
    def eps(weights):
        return gather(weights, lambda _, stream: stream.config.get("rms_norm_eps"))

    model = make_model("llama", 0, rms_norm_eps=0.25)
    model.save_pretrained(tmp_path)
    (tmp_path / "other.safetensors").symlink_to("model.safetensors")
    assert {eps(each) for each in (model, Replicated(model), tmp_path, tmp_path / "model.safetensors")} == {0.25}
    two = torch.nn.ModuleDict({"policy": model, "critic": make_model("llama", 1)})
    assert {eps(each) for each in (model.state_dict(), two, tmp_path / "other.safetensors")} == {None}
    for text in ("", "[1]", "{"):
        (tmp_path / "config.json").write_text(text)
        assert eps(tmp_path) is None


def test_keep_picks_among_the_experts():
    model = make_model("qwen3_moe", 0)
    expected = {name: tensor for name, tensor in saved(model).items() if ".experts.2.up" in name}
    assert len(expected) == 2
    assert_same(gathered(model, keep=expected.__contains__), expected)


def test_only_the_same_view_is_a_tie():
    square = torch.arange(4.0).view(2, 2)
    weights = {"a": square, "tied": square.detach(), "t": square.T, "row": square[0], "e": ONE[:0], "f": ONE[:0]}
    assert list(gathered(weights)) == ["a", "t", "row", "e", "f"]
    assert "tied" in gathered(weights, keep=lambda name: name != "a")
    assert list(gathered(list(weights.items()))) == list(weights)


def test_a_plain_module_is_not_copied():
    model = torch.nn.BatchNorm1d(3)
    model.register_buffer("cache", ONE, persistent=False)
    addresses = gather(model, lambda _, tensors: {name: tensor.data_ptr() for name, tensor in tensors})
    assert addresses == {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}


def test_fused_experts_are_split_without_a_copy():
    model = make_model("qwen3_moe", 0)
    fused = model.model.layers[0].mlp.experts.gate_up_proj
    addresses = gather(model, lambda _, tensors: {name: tensor.data_ptr() for name, tensor in tensors})
    assert addresses["model.layers.0.mlp.experts.1.up_proj.weight"] == fused[1, 32:].data_ptr()


def test_a_generator_is_read_lazily_and_may_reuse_its_buffer():
    def pairs(buffer):
        for index in range(3):
            yield str(index), buffer.fill_(index)

    specs, found = gather(pairs(torch.zeros(())), lambda specs, tensors: (specs, collect(specs, tensors)))
    assert specs is None and {name: int(tensor) for name, tensor in found.items()} == {"0": 0, "1": 1, "2": 2}


def test_a_failed_stream_never_looks_finished():
    def deliver(_, tensors):
        next(tensors)
        for _ in range(2):
            with pytest.raises(UpdateRefused):
                next(tensors)
        return "swallowed"

    with pytest.raises(UpdateRefused, match="b: expected a tensor"):
        gather(iter([("a", ONE), ("b", None)]), deliver)


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        (None, {}, "got NoneType"),
        (ONE, {}, "got Tensor"),
        ([ONE], {}, "pairs with str names, got Tensor"),
        ({3: ONE}, {}, r"got \(int, Tensor\)"),
        ({"model": {"a": ONE}}, {}, "model: expected a tensor, got dict"),
        ({"a": ONE.to_sparse()}, {}, "a: expected a dense tensor"),
        (torch.nn.Linear(2, 2, device="meta"), {}, "weight is on the meta device"),
        ([("a", ONE), ("a", ONE)], {}, "both be sent as a"),
        ({"a": ONE, "b": -ONE}, {"rename": lambda _: "c"}, "a and b would both be sent as c"),
        ({"a": ONE}, {"rename": {}.get}, "'a' would be sent as None"),
        ({"a": ONE}, {"timeout": 0}, "timeout"),
    ],
)
def test_bad_input_is_refused_before_delivery(weights, options, message):
    with pytest.raises(UpdateRefused, match=message):
        gather(weights, lambda *_: pytest.fail("delivered"), **options)


def test_a_plain_module_imports_no_framework():
    code = (
        "import sys, torch; from liveweights.gather import gather;"
        "assert len(gather(torch.nn.Linear(2, 2), lambda _, tensors: list(tensors))) == 2;"
        "assert not {'transformers', 'peft', 'deepspeed', 'torch.distributed.tensor'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
