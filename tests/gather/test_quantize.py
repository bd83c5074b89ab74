"""The sender's quantizers against compressed-tensors and transformers, and what it makes of a manifest."""

import itertools
import random

import pytest
import torch

from liveweights.core.manifest import Manifest
from liveweights.core.tensors import Spec
from liveweights.errors import Kind, UpdateRefused
from liveweights.gather import gather, quantizer
from liveweights.gather.quantize import Quantizers
from liveweights.trainer.publication import checked
from tests.models import make_model
from tests.quantized import WEIGHTS, quantization_config, quantize_as_transformers, quantize_tensors, quantize_weight

FORMS = [form for form in WEIGHTS if form != "fp8-static"]
LAYER = "model.layers.0."
Q = f"{LAYER}self_attn.q_proj.weight"


def noise(*shape, seed=0):
    """Over many magnitudes, so that FP8's subnormals occur."""
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).mul(3).exp()).bfloat16()


def manifest_of(tensors, config, dtype=torch.bfloat16):
    specs = {name: Spec.of(tensor) for name, tensor in tensors.items()}
    return Manifest(specs={"embedding": Spec((1 << 20, 8), dtype)} | specs, config={"quantization_config": config})


def oracle(weight, form):
    return {Q.removesuffix("weight") + suffix: tensor for suffix, tensor in quantize_weight(weight, form)[0].items()}


def quantizer_for(weight, form):
    return Quantizers(manifest_of(oracle(weight, form), quantization_config(form), weight.dtype)).by_name[Q]


def sent(manifest, weights, partial=True):
    def deliver(specs, stream):
        specs, tensors = checked(manifest, specs, stream, partial=partial)
        tensors = dict(tensors)
        assert specs is None or specs == {name: Spec.of(tensor) for name, tensor in tensors.items()}
        return tensors

    return gather(weights, deliver)


def assert_same(found, expected):
    assert {name: Spec.of(each) for name, each in found.items()} == {n: Spec.of(t) for n, t in expected.items()}
    for name, tensor in expected.items():
        assert torch.equal(found[name].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)), name


@pytest.fixture(params=["compiled", "torch"])
def either_way(request, monkeypatch):
    """The second is what a GPU runs. Bands are small, so that a weight has several."""
    monkeypatch.setattr(quantizer, "_BAND_VALUES", 20_000)
    if request.param == "torch":
        monkeypatch.setattr(quantizer, "_is_compiled", lambda band: False)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_has_the_oracles_bits(form, either_way):
    shapes = random.Random(0)
    for seed, dtype in enumerate([torch.bfloat16] * 6 + [torch.float16]):
        rows, columns = (256, 256) if seed == 0 else (shapes.randint(2, 400), 8 * shapes.randint(5, 50))
        weight = noise(rows, columns, seed=seed).clamp(-6e4, 6e4).to(dtype)
        assert_same(quantizer_for(weight, form).quantize(weight), oracle(weight, form))
        assert_same(quantizer_for(weight, form).quantize(weight.t().contiguous().t()), oracle(weight, form))


def test_every_bfloat16_rounds_as_torch_does():
    values = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.bfloat16)
    weight = values[values.abs() <= 448].view(2, -1)
    found = quantizer_for(weight, "fp8-tensor").quantize(weight)
    assert_same(found, {Q: weight.to(torch.float8_e4m3fn), f"{Q}_scale": torch.tensor(1.0)})


def test_blocks_agree_with_transformers():
    """It multiplies by a reciprocal, so a value at a tie may round the other way."""
    weight = noise(256, 384)
    values, scales = quantize_as_transformers(weight)
    found = quantizer_for(weight, "fp8-block").quantize(weight)
    torch.testing.assert_close(found[f"{Q}_scale_inv"], scales, rtol=3e-7, atol=0)
    steps = (found[Q].view(torch.uint8).int() - values.view(torch.uint8).int()).abs()
    assert steps.max() <= 1 and steps.float().mean() < 0.005


@pytest.mark.parametrize("form", FORMS)
def test_zeros_get_a_scale_that_is_not_zero(form, either_way):
    weight = noise(256, 256)
    weight[:128] = 0
    for weight in (weight, torch.zeros_like(weight)):  # noqa: B020
        found, expected = quantizer_for(weight, form).quantize(weight), oracle(weight, form)
        scales = list(found)[1]
        assert (found[scales] > 0).all()
        if form == "fp8-ue8m0":  # transformers gives such a block the scale 1, and any power of two will do.
            assert (found.pop(scales).frexp().mantissa == 0.5).all()
            del expected[scales]
        assert_same(found, expected)


@pytest.mark.parametrize("form", FORMS)
def test_nan_and_infinity_are_refused(form, either_way):
    made = quantizer_for(noise(200, 160), form)
    for value, place in itertools.product([torch.nan, -torch.nan, torch.inf, -torch.inf, 3.4e38], [(0, 0), (199, 159)]):
        weight = noise(200, 160).float()  # The last value is finite until it is rounded to bfloat16.
        weight[place] = value
        with pytest.raises(UpdateRefused, match=f"{Q} holds NaN or infinity") as refusal:
            made.quantize(weight)
        assert refusal.value.kind == Kind.FINITE


@pytest.mark.parametrize("form", ["fp8-block", "fp8-channel", "int4"])
def test_shards_of_whole_blocks_make_up_the_whole(form):
    weight = noise(300, 416)
    made, expected = quantizer_for(weight, form), oracle(weight, form)
    whole = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    columns = [0, 416] if form == "fp8-channel" else [0, 256, 416]
    elements = 0
    for (top, bottom), (left, right) in itertools.product(*map(itertools.pairwise, ([0, 128, 128, 300], columns))):
        shard = weight[top:bottom, left:right]
        regions = made.regions((top, left), shard.shape)
        for name, part in made.quantize(shard, (top, left)).items():
            whole[name][tuple(slice(start, start + size) for start, size in zip(*regions[name], strict=True))] = part
            elements += part.numel()
    assert_same(whole, expected)
    assert elements == sum(tensor.numel() for tensor in expected.values())
    assert made.regions((0, 0), (128, 200)) is made.regions((0, 16), (128, 400)) is None
    with pytest.raises(UpdateRefused, match="whole blocks"):
        made.quantize(weight[:, :200])


@pytest.mark.parametrize("form", ["fp8-block", "fp8-tensor", "int4"])
def test_fused_names_and_float32_give_the_same(form):
    """The parts end within a block, so each has to be quantized by itself."""
    names = [Q.replace("q_proj", f"{each}_proj") for each in "qkv"]
    weights = {name: noise(rows, 160, seed=rows) for name, rows in zip(names, (192, 64, 65), strict=True)}
    expected = quantize_tensors(weights, form)[0]
    manifest = manifest_of(expected, quantization_config(form))
    fused = {Q.replace("q_proj", "qkv_proj"): torch.cat(list(weights.values()))}
    masters = {name: (tensor.float() * 1.001).requires_grad_() for name, tensor in weights.items()}
    for given in (weights, fused, iter(fused.items()), masters, expected):
        assert_same(sent(manifest, given), expected)


@pytest.mark.parametrize("form", ["fp8-block", "int4"])
def test_fused_experts_are_sent_one_by_one(form):
    model = make_model("qwen3_moe", 0, num_hidden_layers=1)
    model.config.architectures = [type(model).__name__]
    checkpoint = {name: tensor for name, tensor in model.state_dict().items() if ".experts." not in name}
    for index, experts in itertools.product(range(4), [model.model.layers[0].mlp.experts]):
        parts = zip(
            ("gate", "up", "down"), (*experts.gate_up_proj[index].chunk(2), experts.down_proj[index]), strict=True
        )
        checkpoint |= {f"{LAYER}mlp.experts.{index}.{part}_proj.weight": tensor.detach() for part, tensor in parts}
    expected = quantize_tensors(checkpoint, form)[0]
    # As verl starts a server: the folder's config is that of a bf16 model.
    manifest = Manifest(
        specs={name: Spec.of(tensor) for name, tensor in expected.items()},
        config=model.config.to_dict(),
        overrides={"quantization_config": quantization_config(form)},
    )
    for given in (model, model.state_dict(), model.named_parameters()):
        assert_same(sent(manifest, given, partial=False), expected)


def test_a_tied_head_is_quantized_and_the_embedding_is_not():
    weight = noise(300, 64)
    head = {f"lm_head.{suffix}": tensor for suffix, tensor in quantize_weight(weight, "int4")[0].items()}
    expected = {"model.embed_tokens.weight": weight} | head
    manifest = manifest_of(expected, quantization_config("int4"))
    assert_same(sent(manifest, {"model.embed_tokens.weight": weight, "lm_head.weight": weight}), expected)


def test_a_wrong_shape_and_a_stray_scale_are_refused():
    weight = noise(128, 256)
    expected = oracle(weight, "fp8-block")
    manifest = manifest_of(expected, quantization_config("fp8-block"))
    for form in (dict, lambda tensors: iter(tensors.items())):
        with pytest.raises(UpdateRefused, match=r"expected shape \(128, 256\), got \(256, 128\)"):
            sent(manifest, form({Q: weight.t()}))
        with pytest.raises(UpdateRefused, match="weight_scale_inv would be sent twice"):
            sent(manifest, form(expected | {Q: weight}))


def _int4_config(**changes):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": WEIGHTS["int4"] | changes}}}


_U8, _FP8, _I32, _BF16 = torch.uint8, torch.float8_e4m3fn, torch.int32, torch.bfloat16
EXPERTS = f"{LAYER}mlp.experts.down_proj"
OTHER_FORMATS = {
    "mxfp8": (Q, {"quant_method": "mxfp8"}, {"": ((64, 64), _FP8), "_scale_inv": ((64, 2), _U8)}),
    "mxfp4": (EXPERTS, {"quant_method": "mxfp4"}, {"_blocks": ((4, 64, 2, 16), _U8), "_scales": ((4, 64, 2), _U8)}),
    "nvfp4": (Q, {"quant_method": "modelopt"}, {"": ((64, 32), _U8), "_scale": ((64, 4), _FP8)}),
    "nvfp4-packed": (Q, _int4_config(type="float"), {"_packed": ((64, 32), _U8), "_scale": ((64, 4), _FP8)}),
    "int8-packed": (Q, _int4_config(num_bits=8), {"_packed": ((64, 16), _I32), "_scale": ((64, 2), _BF16)}),
    "asymmetric": (Q, _int4_config(symmetric=False), {"_packed": ((64, 8), _I32), "_scale": ((64, 2), _BF16)}),
    "reordered": (Q, _int4_config(actorder="group"), {"_packed": ((64, 8), _I32), "_scale": ((64, 2), _BF16)}),
}


@pytest.mark.parametrize("form", OTHER_FORMATS)
def test_other_formats_go_only_as_sent(form):
    name, config, parts = OTHER_FORMATS[form]
    tensors = {name + suffix: noise(*shape).abs().clamp(max=100).to(dtype) for suffix, (shape, dtype) in parts.items()}
    manifest = manifest_of(tensors, config)
    assert_same(sent(manifest, tensors), tensors)
    with pytest.raises(UpdateRefused, match=f"{name} is not quantized.*NVFP4, send the quantized") as refusal:
        sent(manifest, {name: noise(4, 64, 64) if name == EXPERTS else noise(64, 64)})
    assert refusal.value.kind == Kind.DTYPE
