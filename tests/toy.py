"""A toy model that loads as SGLang's do: fused, sharded, padded and tied, with a buffer that no checkpoint holds."""

import torch
import xxhash
from torch import nn

from liveweights.core.manifest import Manifest
from liveweights.core.tensors import Spec
from liveweights.worker.proof import Unfit
from liveweights.worker.twin import hollowed

VOCABULARY, PADDED, LAYERS = 100, 128, 2
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
Q = "model.layers.0.self_attn.q_proj.weight"
IGNORED = "model.layers.0.self_attn.rotary_emb.inv_freq"


def weights(seed, hidden=64, dtype=torch.bfloat16):
    """A checkpoint, in which every tensor depends on `seed`."""
    shapes = {EMBEDDING: (VOCABULARY, hidden)}
    for layer in range(LAYERS):
        for name, rows in {"q": hidden, "k": hidden // 2, "v": hidden // 2, "o": hidden}.items():
            shapes[f"model.layers.{layer}.self_attn.{name}_proj.weight"] = (rows, hidden)
    shapes[NORM] = (hidden,)
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in shapes.items()}


def manifest(hidden=64, strict=True):
    """As read from the start-up checkpoint, before the survey."""
    specs = {name: Spec.of(tensor) for name, tensor in weights(0, hidden).items()}
    return Manifest(specs=specs | {IGNORED: Spec((4,), torch.float32)}, aliases={HEAD: EMBEDDING}, strict=strict)


def started(checkpoint, make=None, **arguments):
    """A cold start."""
    model = (make or Toy)(**{"hidden": len(checkpoint[NORM])} | arguments)
    model.started_on = checkpoint
    model.load(checkpoint.items())
    model.pack()
    return model


def token(checkpoint, kind="plain", size=1):
    """What a model that started on this checkpoint says."""
    return sum(started(checkpoint, kind=kind, rank=rank, size=size).forward() for rank in range(size))


class Toy:
    """A `worker.model.Model`. Kind "derived" computes a tensor as it loads, and "repacked" changes one after loading.

    "repacked" has no twin, so its own loader writes it in place. "packed for good" has one, and like most of SGLang's
    quantization methods cannot undo its packing.
    """

    def __new__(cls, *given, **named):
        model = super().__new__(cls)
        model.again = lambda: cls(*given, **named)
        return model

    def __init__(self, hidden=64, rank=0, size=1, kind="plain", device="cpu"):
        self.hidden, self.rank, self.size, self.kind = hidden, rank, size, kind
        self.root = nn.Module()
        self.modules = [self.root]
        shapes = {EMBEDDING: (PADDED // size, hidden), NORM: (hidden,)}
        for layer in range(LAYERS):
            shapes[f"model.layers.{layer}.self_attn.qkv_proj.weight"] = (2 * hidden // size, hidden)
            shapes[f"model.layers.{layer}.self_attn.o_proj.weight"] = (hidden, hidden // size)
        for name, shape in shapes.items():
            self._add(name, nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16, device=device), requires_grad=False))
        self._add(HEAD, self.root.get_parameter(EMBEDDING))
        self.root.register_buffer("rotary", torch.arange(4096.0, device=device), persistent=False)
        self.root.scale = torch.ones(hidden, dtype=torch.bfloat16, device=device)

    def load(self, tensors):
        for name, tensor in tensors:
            part = name.split(".")[-2]
            if name in (EMBEDDING, HEAD):
                held = self.root.get_parameter(name).data
                mine = tensor[self.rank * len(held) : (self.rank + 1) * len(held)]
                held[: len(mine)].copy_(mine)
            elif part in ("q_proj", "k_proj", "v_proj"):
                start = {"q_proj": 0, "k_proj": 2, "v_proj": 3}[part] * self.hidden // 2 // self.size
                mine = self._shard(tensor, 0)
                self.root.get_parameter(name.replace(part, "qkv_proj")).data[start : start + len(mine)].copy_(mine)
            elif part == "o_proj":
                self.root.get_parameter(name).data.copy_(self._shard(tensor, 1))
            elif name == NORM:
                self.root.get_parameter(name).data.copy_(tensor)
                self.derive()

    def blank(self):
        if self.kind == "repacked":
            raise Unfit("It can be built only once.")
        made = []
        hollowed(lambda: made.append(self.again()) or made[0].root, self.root)
        return made[0]

    def checkpoint(self, names):
        return [(name, self.started_on[name]) for name in names]

    def methods(self, module):
        return []

    def pack_only(self, modules):
        if self.root.model.norm in modules:
            self.pack()

    def derive(self):
        if self.kind == "derived":
            self.root.scale.copy_(self.root.get_parameter(NORM) + 1)

    def pack(self):
        if self.kind in ("repacked", "packed for good"):
            self._roll(1)

    def unpack(self):
        if self.kind == "repacked":
            self._roll(-1)

    def _roll(self, places):
        """So that packing twice, or in place of unpacking, shows."""
        weight = self.root.get_parameter(NORM).data
        weight.copy_(weight.roll(places))

    def forward(self):
        """A token that depends on every bit that this rank holds."""
        state = xxhash.xxh32()
        for tensor in (*self.root.parameters(), self.root.rotary, self.root.scale):
            state.update(tensor.data.cpu().view(torch.uint8).numpy())
        return state.intdigest()

    def _shard(self, tensor, axis):
        length = tensor.shape[axis] // self.size
        return tensor.narrow(axis, self.rank * length, length)

    def _add(self, name, parameter):
        module = self.root
        *path, leaf = name.split(".")
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, nn.Module())
            module = getattr(module, step)
        module.register_parameter(leaf, parameter)
