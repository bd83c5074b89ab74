"""PEFT adapters on the tiny models, with PEFT's own log-probabilities for them."""

import copy
import json
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from tests.server.harness import PROMPT, Server, logprobs

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
LINEAR = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
TOLERANCE = 0.01
"""In nats, with both sides in float32."""


class Adapter:
    """A seeded adapter, as a PEFT model and as its folder."""

    def __init__(self, folder, base, seed, **config):
        self.label, self.path = Path(folder).name, str(folder)
        config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": LINEAR, **config})
        self.model = get_peft_model(base.model().float(), config).eval()
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in self.model.named_parameters():
            if "lora_" in name:
                parameter.data = 0.1 * torch.randn(parameter.shape, generator=generator)
        self.model.save_pretrained(folder, save_embedding_layers="lm_head" in config.target_modules)

    @property
    def tensors(self):
        return {name: tensor.clone() for name, tensor in load_file(f"{self.path}/adapter_model.safetensors").items()}

    @property
    def config(self):
        return json.loads(Path(self.path, "adapter_config.json").read_text())

    def changed(self, folder, tensors=None, **config):
        """The path of a copy with other tensors or another config."""
        folder.mkdir()
        save_file(self.tensors if tensors is None else tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(self.config | config))
        return str(folder)

    def on(self, base):
        """The PEFT model with another base's weights."""
        model, weights = copy.deepcopy(self.model), base.tensors
        for name, parameter in model.named_parameters():
            if (plain := name.removeprefix("base_model.model.").replace(".base_layer", "")) in weights:
                parameter.data = weights[plain].float()
        return model


def error(model, output, prompt=PROMPT, start=0):
    """The largest difference between these (token, logprob) pairs, from `start` on, and the model's own."""
    tokens, found = zip(*output, strict=True)
    with torch.no_grad():
        rows = model(torch.tensor([[*prompt, *tokens]])).logits[0].log_softmax(-1)[len(prompt) - 1 : -1]
    return (torch.tensor(found) - rows[range(len(tokens)), tokens])[start:].abs().max().item()


def spans(answer):
    return [span["version"] for span in answer["meta_info"]["weight_versions"]]


class LoraServer(Server):
    """In float32, with a pool for rank 8."""

    def __init__(self, start, *flags, modules=LINEAR, **options):
        lora = ["--enable-lora", "--max-lora-rank=8", "--lora-target-modules", *modules]
        super().__init__(start, "--dtype=float32", *lora, *flags, **options)

    def try_swap(self, name, path, label="refused", **options):
        source = {"type": "disk", "path": path}
        return self.post("/publish_weights", source=source, adapter=name, version=label, **options)

    def swap(self, name, adapter, **options):
        response = self.try_swap(name, adapter.path, adapter.label, **options)
        assert response.status_code == 200, response.text
        return response.json()

    def assert_adapter(self, name, adapter, label=True, model=None):
        """On every replica: generation matches PEFT, and the tokens carry the label."""
        for replica in range(self.status()["dp_size"]):
            answer = self.generate(3, lora_path=name, extra_key=str(time.monotonic_ns()), routed_dp_rank=replica)
            assert error(model or adapter.model, logprobs(answer)) < TOLERANCE
            assert spans(answer) == [adapter.label if label is True else label]

    def clear(self):
        assert self.process.alive, self.process.log()[-5000:]
        self.ok("/abort_weight_update")
        self.ok("/resume_memory_occupation")
        self.ok("/continue_generation")
        self.ok("/abort_request", abort_all=True)
        for name in self.status()["adapters"]:
            self.post("/remove_adapter", adapter=name, in_flight="abort")
        if self.status()["version"] != self.start.label:
            self.publish(self.start)
        return self
