"""Block FP8 from a bf16 trainer, against quantizing, saving and loading through stock, and beside a bf16 server."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from safetensors.torch import save_file

from benchmark import rig
from benchmark.rig import heading, judge, ms, show
from benchmark.stock import Stock
from liveweights import Publisher
from liveweights.gather.quantize import Quantizers
from tests.models import make_model, make_tokenizer
from tests.quantized import quantization_config, quantize_as_transformers

# SGLang needs whole blocks in each fused projection, which SmolLM2 does not have. These are Qwen3-0.6B's sizes.
SIZES = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}


def by_transformers(tensors):
    quantized = dict(tensors)
    for name in tensors:
        if name.endswith("_proj.weight"):
            quantized[name], quantized[f"{name}_scale_inv"] = quantize_as_transformers(tensors[name])
    return quantized


def write_folders(root, layers):
    """A bf16 folder and an FP8 one for servers to start on, and two versions in bf16."""
    model = make_model("qwen3", 0, **SIZES, head_dim=128, num_hidden_layers=layers)
    first = {name: tensor.detach() for name, tensor in model.named_parameters()}
    model.config.architectures = [type(model).__name__]
    config = model.config.to_dict()
    forms = {
        "bf16": (first, {}),
        "fp8": (by_transformers(first), {"quantization_config": quantization_config("fp8-block")}),
    }
    for form, (tensors, more) in forms.items():
        make_tokenizer().save_pretrained(root / form)
        save_file(tensors, root / form / "model.safetensors")
        (root / form / "config.json").write_text(json.dumps(config | more))
    return root / "bf16", root / "fp8", [first, {name: tensor.roll(1, -1) for name, tensor in first.items()}]


def main(layers=8, rounds=5):
    with tempfile.TemporaryDirectory() as root:
        bf16_path, fp8_path, versions = write_folders(Path(root), layers)
        with (
            rig.servers(fp8_path) as (theirs, ours),
            rig.servers(bf16_path, stock=0) as (plain,),
            Stock(theirs.url) as stock,
            Publisher(ours.url) as to_fp8,
            Publisher(plain.url) as to_bf16,
        ):
            quantizers, fp8, bf16 = Quantizers.of(to_fp8.manifest()), [], []
            ways = {
                "stock: transformers' quantizer, save and load": lambda tensors: stock.by_disk(
                    by_transformers(tensors)
                ),
                "stock: our quantizer, save and load": lambda t: stock.by_disk(dict(quantizers.tensors(t.items()))),
                "liveweights to the FP8 server": lambda tensors: fp8.append(to_fp8.publish(tensors)),
                "liveweights to a bf16 server": lambda tensors: bf16.append(to_bf16.publish(tensors)),
            }
            heading(f"{rig.nbytes(versions[0]) / 1e6:.0f} MB of bf16: from the trainer until served, on an idle server")
            took = rig.race({name: lambda n, way=way: way(versions[n % 2]) for name, way in ways.items()}, rounds)
            assert to_fp8.verify(versions[rounds % 2]) == []
            assert rig.generate(ours.url, 2) == rig.generate(theirs.url, 2)
    for name, seconds in took.items():
        show(name, ms(seconds))
    usual, with_our_quantizer, published, _ = took.values()
    judge("against stock with transformers' quantizer", usual / published, at_least=2)
    show("against stock with our quantizer", f"{with_our_quantizer / published:.2f}x")
    show("bytes sent, FP8 over bf16", f"{fp8[-1].bytes_sent / bf16[-1].bytes_sent:.2f}")
    pause, bf16_pause = (statistics.median(receipt.pause_seconds for receipt in each[1:]) for each in (fp8, bf16))
    judge(f"commit pause, {ms(pause)}, against bf16's {ms(bf16_pause)}", pause / bf16_pause, at_most=2)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
