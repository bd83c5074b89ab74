"""Loads random values into one layer of the twin, to prove the copy plan there and to group what the plan cannot do."""

import functools
from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass, replace

import torch

from liveweights.core.manifest import is_static_scale
from liveweights.core.tensors import Spec
from liveweights.errors import some
from liveweights.worker.layers import Layer, Placed
from liveweights.worker.model import fingerprints, span_of
from liveweights.worker.plan import Block, Plan
from liveweights.worker.twin import ModelSlot, TensorGroup, Twin, Value

# A prime, so that no two rows or shards of a tensor repeat each other.
_NOISE = 1_048_573
Prints = dict[ModelSlot, object]


class Unfit(Exception):
    """The twin cannot stand in for the live model."""


@dataclass(frozen=True, kw_only=True)
class _Trial:
    """What loading a whole layer left in each slot."""

    prints: Prints
    unplanned: Prints
    """Of the bytes that the copy plan does not write."""
    misfits: set[ModelSlot]
    copied: set[str]


class Proof:
    """Owns what two loads of different values have shown of one layer. It runs at start-up, on the scheduler's thread.

    Nothing here is a collective.
    """

    def __init__(self, twin: Twin, layer: Layer, specs: Mapping[str, Spec], placed: Mapping[str, list[Placed]]) -> None:
        self._twin, self.layer, self._specs = twin, layer, specs
        self._placed = {name: placed[name] for name in layer.names if name in placed}
        first, second = self._try(0), self._try(1)
        self.copied = first.copied & second.copied
        """The tensors that are served just as the copy plan would write them."""
        self._varying = {slot: each for slot, each in first.prints.items() if second.prints.get(slot) != each}
        self._derived = {slot for slot in self._varying if first.unplanned[slot] != second.unplanned.get(slot)}
        self._misfits = first.misfits | second.misfits

    def groups(self, unplanned: Set[str]) -> list[TensorGroup]:
        """The smallest groups that give what the whole layer gave, if the copy plan stages all but these names."""
        taken, outputs = self._with_neighbours(set(unplanned), self._derived)
        if not (taken or outputs):
            return []
        layer = self.layer
        free = set(layer.paths).difference(*(paths for _, paths in layer.clusters))
        parts: list[tuple[list[str], set[str], set[ModelSlot]]] = []
        for names, paths in layer.clusters:
            made = self._made_by(names, paths | free) & outputs
            # A bias may keep the copy plan, and a sender may leave out the scales of activations.
            finer = [[name for name in names if _sort(name, taken) == sort] for sort in range(3)]
            if made and len(finer := [each for each in finer if each]) > 1:
                each_made = [self._made_by(each, paths | free) & outputs for each in finer]
                if set().union(*each_made) == made and sum(map(len, each_made)) == len(made):
                    split = [(each, paths, slots) for each, slots in zip(finer, each_made, strict=True)]
                    if all(slots or taken.isdisjoint(each) for each, _, slots in split):
                        parts += split
                        continue
            parts.append((names, paths, made))
        if sorted(slot for _, _, slots in parts for slot in slots) != sorted(outputs):
            parts = [(layer.names, set(layer.paths), outputs)]
        return [self._group(*part, taken) for part in parts if part[2] or not taken.isdisjoint(part[0])]

    def _group(self, names: list[str], paths: set[str], outputs: set[ModelSlot], taken: set[str]) -> TensorGroup:
        derives = taken.isdisjoint(names)
        if not derives:
            if paths and not outputs:
                raise Unfit(f"{some(names)} change no tensor that can be found in the model.")
            outputs = outputs | {slot for name in names for slot, _ in self._placed.get(name, ())}
        if misfits := outputs & self._misfits:
            raise Unfit(f"These are served in another layout than loading gives: {some(map(str, misfits))}.")
        return TensorGroup(
            names=tuple(names),
            paths=tuple(paths | {slot.path for slot in outputs}),
            outputs=tuple(sorted(outputs)),
            derives=derives,
            nbytes=sum(self._specs[name].nbytes for name in names),
        )

    def _with_neighbours(self, taken: set[str], outputs: set[ModelSlot]) -> tuple[set[str], set[ModelSlot]]:
        """A storage is written by the twin or by the plan, never by both."""
        storages = {slot: each.untyped_storage() for slot, each in self._twin.live_tensors(self._varying).items()}
        held = {name: {storages.get(slot) for slot, _ in each} - {None} for name, each in self._placed.items()}
        theirs = {storages.get(slot) for slot in outputs} - {None}
        while True:
            theirs = theirs.union(*(held.get(name, ()) for name in taken))
            if not (more := {name for name, each in held.items() if each & theirs} - taken):
                return taken, outputs | {slot for slot, storage in storages.items() if storage in theirs}
            taken = taken | more

    def _try(self, seed: int) -> _Trial:
        twin, paths = self._twin, self.layer.paths
        noise = dict(self._noise(self.layer.names, seed))
        with twin.opened(paths):
            twin.model.load(noise.items())
            loaded = _prints(twin.values(paths))
            twin.pack(set(paths))
            values = twin.values(paths)
        prints = _prints(values)
        repacked = {slot for slot in prints if loaded.get(slot) != prints[slot]}
        misfits = {slot for slot, value in values.items() if not twin.fits(slot, value)}
        sound = {slot: each for slot, each in _tensors(values).items() if slot not in repacked | misfits}
        blocks = {
            name: [placed.within(sound[placed.slot]) for placed in each]
            for name, each in self._placed.items()
            if all(placed.slot in sound for placed in each)
        }
        plan, unplanned = Plan(self._specs, blocks), dict(prints)
        for slot, tensor in _tensors(values).items():
            if tensor.untyped_storage() in plan.contents:
                unplanned[slot] = fingerprints(plan.gaps(tensor.untyped_storage()))
        copied = {name for name, each in blocks.items() if all(_holds(block, noise[name]) for block in each)}
        return _Trial(prints=prints, unplanned=unplanned, misfits=misfits, copied=copied)

    def _made_by(self, names: list[str], paths: set[str]) -> set[ModelSlot]:
        """The slots that these tensors alone fill as the whole layer did."""
        try:
            with self._twin.opened(paths):
                self._twin.model.load(self._noise(names, 0))
                self._twin.pack(paths)
                prints = _prints(self._twin.values(paths))
        except Exception:  # A loader may insist on other tensors, and these then load with the whole layer.
            return set()
        return {slot for slot, each in prints.items() if self._varying.get(slot) == each}

    def _noise(self, names: Collection[str], seed: int) -> Iterator[tuple[str, torch.Tensor]]:
        """Views of one pool, since a rank may have no room for a whole layer's unsharded tensors."""
        specs, pools = {name: self._specs[name] for name in names}, {}
        for dtype in {spec.dtype for spec in specs.values()}:
            largest = max(spec.numel for spec in specs.values() if spec.dtype == dtype)
            pools[dtype] = _pool(dtype, seed).to(self._twin.device).repeat(largest // _NOISE + 2)
        for index, name in enumerate(self.layer.names):
            if spec := specs.get(name):
                # Loaders insist that projections of one input have one scale for it.
                start = 0 if name.endswith(".input_scale") else (index + 1) * 7919 * (seed + 1) % _NOISE
                tensor = pools[spec.dtype][start:][: spec.numel].view(spec.shape)
                yield name, tensor if name in self._placed else tensor.clone()  # The loader may change it.


def like(group: TensorGroup, proved: Layer, layer: Layer) -> TensorGroup:
    """The same group in a layer of the same kind."""
    names, paths = (
        dict(zip(*pair, strict=True)) for pair in ((proved.names, layer.names), (proved.paths, layer.paths))
    )
    return replace(
        group,
        names=tuple(names[name] for name in group.names),
        paths=tuple(paths[path] for path in group.paths),
        outputs=tuple(ModelSlot(paths[path], key) for path, key in group.outputs),
    )


def _sort(name: str, taken: set[str]) -> int:
    return 0 if name not in taken else 1 if is_static_scale(name) else 2


@functools.lru_cache(maxsize=8)
def _pool(dtype: torch.dtype, seed: int) -> torch.Tensor:
    """The two seeds' ranges do not overlap, so that even a single value differs between them."""
    noise = torch.rand(_NOISE, generator=torch.Generator().manual_seed(seed), dtype=torch.float32) + 0.5 + 1.5 * seed
    return (noise if dtype.is_floating_point else noise * 32).to(dtype)


def _tensors(values: Mapping[ModelSlot, Value]) -> dict[ModelSlot, torch.Tensor]:
    return {slot: each for slot, each in values.items() if isinstance(each, torch.Tensor) and not each.is_meta}


def _prints(values: Mapping[ModelSlot, Value]) -> Prints:
    tensors = _tensors(values)
    hashes = zip(tensors, fingerprints(list(map(span_of, tensors.values()))), strict=True)
    return {**{slot: repr(each) for slot, each in values.items() if isinstance(each, float)}, **dict(hashes)}


def _holds(block: Block, tensor: torch.Tensor) -> bool:
    offset, stride, rows, run = block.region
    sent = tensor.reshape(-1).view(torch.uint8)[offset:].as_strided((rows, run), (stride, 1))
    return torch.equal(block.span.view().view(rows, run), sent)
