"""The direct transport's routes for a model of a trillion parameters, from 256 trainer ranks to 128 server ranks.

Only shapes are needed, so one process can do a rank's work. The other ranks' layouts are made here by arithmetic.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from benchmark import rig
from liveweights.core import routes
from liveweights.core.digest import Region
from liveweights.core.routes import Layout, Routes

# Kimi K2's dimensions, in bf16.
LAYERS, EXPERTS, HIDDEN, VOCABULARY, HEADS, ITEMSIZE = 61, 384, 7168, 163840, 64, 2
STAGES = 16


class Kind(NamedTuple):
    """A shape, and the axis along which tensor parallelism cuts it, if any."""

    rows: int
    columns: int = 1
    axis: int | None = None
    is_expert: bool = False

    def part(self, axis, number, parts):
        width, whole = self.columns * ITEMSIZE, Region.dense(0, self.rows * self.columns * ITEMSIZE)
        if axis is None or parts == 1:
            return (whole,)
        step = -(-self[axis] // parts)
        first, count = number * step, min(step, self[axis] - number * step)
        if count <= 0:
            return ()
        if axis == 0:
            return (Region.dense(first * width, count * width),)
        return (Region(first * ITEMSIZE, width, self.rows, count * ITEMSIZE),)


def _tensors():
    """Each one's name, kind, layer and expert."""

    def mlp(prefix, width, layer, expert=-1):
        for name, shape in {"gate": (width, HIDDEN, 0), "up": (width, HIDDEN, 0), "down": (HIDDEN, width, 1)}.items():
            yield f"{prefix}.{name}_proj.weight", Kind(*shape, expert >= 0), layer, expert

    in_each_layer = {
        "input_layernorm": Kind(HIDDEN),
        "post_attention_layernorm": Kind(HIDDEN),
        "self_attn.q_a_proj": Kind(1536, HIDDEN),
        "self_attn.q_a_layernorm": Kind(1536),
        "self_attn.q_b_proj": Kind(HEADS * 192, 1536, 0),
        "self_attn.kv_a_proj_with_mqa": Kind(576, HIDDEN),
        "self_attn.kv_a_layernorm": Kind(512),
        "self_attn.kv_b_proj": Kind(HEADS * 256, 512, 0),
        "self_attn.o_proj": Kind(HIDDEN, HEADS * 128, 1),
    }
    yield "model.embed_tokens.weight", Kind(VOCABULARY, HIDDEN, 0), -1, -1
    for layer in range(LAYERS):
        at = f"model.layers.{layer}"
        yield from ((f"{at}.{name}.weight", kind, layer, -1) for name, kind in in_each_layer.items())
        if layer == 0:
            yield from mlp(f"{at}.mlp", 18432, layer)
            continue
        yield f"{at}.mlp.gate.weight", Kind(EXPERTS, HIDDEN), layer, -1
        yield f"{at}.mlp.gate.e_score_correction_bias", Kind(EXPERTS), layer, -1
        yield from mlp(f"{at}.mlp.shared_experts", 2048, layer)
        for expert in range(EXPERTS):
            yield from mlp(f"{at}.mlp.experts.{expert}", 2048, layer, expert)
    yield "model.norm.weight", Kind(HIDDEN), LAYERS, -1
    yield "lm_head.weight", Kind(VOCABULARY, HIDDEN, 0), LAYERS, -1


class Model:
    """The tensors, and their layouts on the ranks of a trainer or a server."""

    def __init__(self):
        names, kinds, layers, experts = zip(*_tensors(), strict=True)
        self.sizes = {name: kind.rows * kind.columns * ITEMSIZE for name, kind in zip(names, kinds, strict=True)}
        self._kinds = {kind: number for number, kind in enumerate(dict.fromkeys(kinds), 1)}
        self._choices = np.array([self._kinds[kind] for kind in kinds], np.int32)
        self._stages, self._experts = (np.array(layers) + 1) // math.ceil((LAYERS + 2) / STAGES), np.array(experts)

    def fsdp(self, ranks):
        return [self._layout(lambda kind, rank=rank: kind.part(0, rank, ranks), True) for rank in range(ranks)]

    def megatron(self, ep, tp):
        stage = self.sharded(ep, ep, tp)
        return [each._replace(choices=each.choices * (self._stages == at)) for at in range(STAGES) for each in stage]

    def sharded(self, ranks, ep, tp):
        """Experts are dealt to `ep` groups and cut within each. The rest is cut `tp` ways, and repeated."""
        across = ranks // ep

        def of(rank):
            def part(kind):
                return kind.part(kind.axis, *((rank % across, across) if kind.is_expert else (rank % tp, tp)))

            return self._layout(part, (self._experts < 0) | (self._experts // (EXPERTS // ep) == rank // across))

        return list(map(of, range(ranks)))

    def _layout(self, part, is_held):
        patterns = {(): 0}
        numbers = [0, *(patterns.setdefault(part(kind), len(patterns)) for kind in self._kinds)]
        return Layout(list(patterns), np.array(numbers, np.int32)[self._choices * is_held])


model = functools.cache(Model)
TRAINERS = {
    "Megatron, PP 16, EP 16, TP 2": lambda: model().megatron(16, 2),
    "FSDP2": lambda: model().fsdp(256),
}
SERVERS = {
    "1 of EP 128, attention TP 8": lambda: model().sharded(128, 128, 8),
    "2 of EP 64": lambda: model().sharded(64, 64, 64) * 2,
    "2 of TP 64": lambda: model().sharded(64, 1, 64) * 2,
}


def seconds_on_a_rank(rank, held, needed):
    """From its own regions and the other ranks' encoded layouts to its moves, with nothing remembered."""
    sizes, (patterns, choices) = model().sizes, held[rank]
    mine = {name: patterns[choice] for name, choice in zip(sizes, choices.tolist(), strict=True) if choice}
    senders, receivers = ([layout.encode() for layout in side] for side in (held, needed))
    routes._fault.cache_clear()

    def work():
        senders[rank] = Layout.of(list(sizes), mine).encode()
        Routes(sizes, *(list(map(Layout.decode, side)) for side in (senders, receivers))).moves(rank)

    return rig.seconds(work)


def main():
    sizes = model().sizes
    rig.heading(f"Routes for {sum(sizes.values()) / ITEMSIZE / 1e12:.2f}T parameters in {len(sizes):,} tensors")
    for trainer, holding in TRAINERS.items():
        for server, needing in SERVERS.items():
            held, needed = holding(), needing()
            rig.heading(f"{len(held)} ranks ({trainer}) to {len(needed)} (servers: {server})")
            slowest = max(seconds_on_a_rank(rank, held, needed) for rank in (0, len(held) // 2, len(held) - 1))
            rig.judge("computing them, on the slowest of three ranks", slowest, at_most=10, form="{:.2f} s")
            traffic = Routes(sizes, held, needed).traffic()
            for side, loads in {"trainer": traffic.sum(axis=1), "server": traffic.sum(axis=0)}.items():
                label = f"busiest {side} rank's link, {loads.max() / 1e9:.1f} GB, against the mean"
                rig.judge(label, loads.max() / loads.mean(), at_most=1.2)


if __name__ == "__main__":
    main()
