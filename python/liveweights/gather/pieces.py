"""What one trainer rank sends in a direct update: its own shards, in the server's form, cut along the routes."""

import functools
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import msgspec
import numpy as np
import torch

from liveweights.core import routes
from liveweights.core.digest import Region
from liveweights.core.manifest import Manifest, is_plain_float
from liveweights.core.routes import WHOLE, Layout, Move, Routes
from liveweights.core.tensors import Spec, dtype_name
from liveweights.gather.boxes import Box, as_regions, seen_through
from liveweights.gather.joint import Joint, sources_of
from liveweights.gather.layout import as_checkpoint_tensors
from liveweights.gather.lora import LoraWeight, ModelTensor
from liveweights.gather.module import Conversion, Converted
from liveweights.gather.quantize import Quantizers
from liveweights.gather.shards import RankTensor
from liveweights.transport.direct import MessageEntry


class Send(NamedTuple):
    """A piece for one server rank, with a view of its rows and the dtype in which they travel."""

    receiver: int
    entry: MessageEntry
    values: torch.Tensor
    dtype: torch.dtype


class RankRoutes(NamedTuple):
    """One rank's routes, by name. They hold for as long as both sides are laid out as they were."""

    moves: dict[str, list[Move]]
    own: list[str]
    """The tensors of which this rank sends its own shards, in the order in which it does."""
    turns: list[list[list[list[str]]]]
    """The other tensors. For each turn and rank, what it gathers: names that are made together, such as experts."""
    needs: Sequence[Layout]


class Pieces:
    """One trainer rank's tensors for one direct update, on the publishing thread. It holds views, and no copies.

    Making it involves no other rank. `plan` and `phases` are collective.
    """

    def __init__(self, joint: Joint, manifest: Manifest) -> None:
        self._joint, self._manifest, quantizers = joint, manifest, Quantizers.of(manifest)
        tensors, plain = joint.selection.tensors, quantizers.plain
        tied = {other: first for first, others in joint.selection.tied_names.items() for other in others}
        self._tensors = as_checkpoint_tensors(plain, {**tensors, **{name: tensors[tied[name]] for name in tied}})
        firsts: dict[object, str] = {}
        for name, tensor in list(self._tensors.items()):
            # A tensor that the trainer ties is sent under a second name only if the server does not tie it too.
            first = firsts.setdefault(tensor, name)
            if first != name and plain.parts(name) in ([], plain.parts(first)):
                del self._tensors[name]
        floats = (name for name, tensor in self._tensors.items() if is_plain_float(tensor.spec))
        self._quantizers = {name: quantizers.by_name[name] for name in floats if name in quantizers.by_name}
        self._outputs = {
            name: self._quantizers[name].outputs if name in self._quantizers else {name: tensor.spec}
            for name, tensor in self._tensors.items()
        }
        self.specs = {output: spec for outputs in self._outputs.values() for output, spec in outputs.items()}
        """What all ranks together send, before any cast."""
        self._index = {name: index for index, name in enumerate(self.specs)}
        self._limit, self.gathering_seconds = 0, 0.0
        self._views: dict[Conversion, dict[str, list[Box] | None]] = {}

    def plan(self, needs: list[bytes], limit: int, known: dict[object, RankRoutes]) -> RankRoutes:
        """Rank 0 gives each server rank's layout over the manifest's sorted names. No piece exceeds `limit` bytes."""
        self._limit = limit
        held: dict[str, Sequence[Region]] = {}
        for name, outputs in self._outputs.items():
            if (boxes := self._boxes(name)) is None:
                held |= dict.fromkeys(outputs, WHOLE)
                continue
            parts = list(self._parts(name, boxes, with_values=False))
            held |= {output: [region for each, region, _ in parts if each == output] for output in outputs}
        mine = msgspec.msgpack.encode((Layout.of(list(self.specs), held).encode(), needs))
        context = repr((self._manifest.fingerprint, limit, self.specs, self._units)).encode()
        return self._joint.call.derive(mine, context, known, self._make_plan)

    def phases(self, plan: RankRoutes) -> Iterator[tuple[set[int], Iterator[Send]]]:
        """For each phase, the server ranks that this rank sends to, and what. The first holds its own shards."""
        distinct = {id(moves): moves for moves in plan.moves.values()}
        yield {move.receiver for moves in distinct.values() for move in moves}, self._own(plan)
        for turn in plan.turns:
            started = time.perf_counter()
            wholes = self._gather(turn)
            self.gathering_seconds += time.perf_counter() - started
            yield set(range(len(plan.needs)) if wholes else ()), self._whole(plan, wholes)

    def _make_plan(self, encoded: list[bytes]) -> RankRoutes:
        call, manifest, names = self._joint.call, self._manifest, list(self.specs)
        given = [msgspec.msgpack.decode(each) for each in encoded]
        held, places = [Layout.decode(each[0]) for each in given], {n: i for i, n in enumerate(sorted(manifest.specs))}
        # The checks of tied, fused and unknown names need whole tensors, and so does any tensor that they stand for.
        unusual = {each for name in names if name not in places for each in (name, *manifest.parts(name))}
        order, needs = np.array([-1 if name in unusual else places[name] for name in names], np.int64), []
        for patterns, choices in map(Layout.decode, given[0][1]):
            needs.append(Layout([*patterns, WHOLE], np.append(choices, np.int32(len(patterns)))[order]))
        is_whole = np.logical_or.reduce([layout.wholes for layout in (*held, *needs)])
        gathered = {name for name in self._tensors if any(is_whole[self._index[each]] for each in self._outputs[name])}
        is_whole[[self._index[output] for name in gathered for output in self._outputs[name]]] = True
        held = [Layout(patterns, np.where(is_whole, 0, choices)) for patterns, choices in held]
        sizes = {name: spec.numel * self._dtype(name).itemsize for name, spec in self.specs.items()}
        moves = Routes(sizes, held, needs).moves(call.rank)
        own = [name for name, outputs in self._outputs.items() if not moves.keys().isdisjoint(outputs)]
        if not all(layout.choices[~is_whole].all() for layout in held):
            # Ranks that hold different layers or experts would otherwise all send to one server rank at a time.
            random.Random(call.rank).shuffle(own)
        units = [wanted for unit in self._units if (wanted := [name for name in unit if name in gathered])]
        return RankRoutes(moves, own, self._take_turns(units), needs)

    def _take_turns(self, units: list[list[str]]) -> list[list[list[list[str]]]]:
        """Deal the tensors out in the model's order, so that a server which loads by the layer gets them so."""
        size = self._joint.call.size
        sizes = [sum(self._tensors[name].spec.nbytes for name in unit) for unit in units]
        enough = min(4 * self._limit, sum(sizes) // (4 * size))
        turns, loads, in_turn = list[list[list[list[str]]]](), [0] * size, dict[int, int]()
        for unit, nbytes in zip(units, sizes, strict=True):
            if not in_turn:
                turns.append([[] for _ in range(size)])
                in_turn = dict.fromkeys(range(size), 0)
            rank = min(in_turn, key=loads.__getitem__)
            turns[-1][rank].append(unit)
            loads[rank] += nbytes
            in_turn[rank] += nbytes
            if in_turn[rank] >= enough:
                del in_turn[rank]
        return turns

    @functools.cached_property
    def _units(self) -> list[list[str]]:
        units: dict[object, list[str]] = {}
        for name, tensor in self._tensors.items():
            units.setdefault(tensor.conversion if isinstance(tensor, Converted) else name, []).append(name)
        return list(units.values())

    def _own(self, plan: RankRoutes) -> Iterator[Send]:
        for name in plan.own:
            seen: Counter[str] = Counter()
            for output, region, values in self._parts(name, self._boxes(name) or [], with_values=True):
                for move in plan.moves.get(output, ()):
                    if move.held == seen[output]:
                        yield from self._cut(
                            move.receiver, MessageEntry(output, move.block, move.region), region, values
                        )
                seen[output] += 1

    def _whole(self, plan: RankRoutes, wholes: dict[str, torch.Tensor]) -> Iterator[Send]:
        for name in list(wholes):
            quantizer, tensor = self._quantizers.get(name), wholes.pop(name)
            for output, values in (quantizer.quantize(tensor) if quantizer else {name: tensor}).items():
                dtype, flat = self._dtype(output), values.reshape(1, values.numel())
                everything = Region.dense(0, values.numel() * dtype.itemsize)
                as_one = MessageEntry(output, None, everything, dtype=dtype_name(dtype), shape=tuple(values.shape))
                for receiver, (patterns, choices) in enumerate(plan.needs):
                    blocks = patterns[choices[self._index[output]]]
                    boxes = [
                        MessageEntry(output, block, region) for block, region in enumerate(blocks) if region.nbytes
                    ]
                    for entry in [as_one] if blocks == WHOLE else boxes:
                        yield from self._cut(receiver, entry, everything, flat)

    def _cut(self, receiver: int, entry: MessageEntry, held: Region, values: torch.Tensor) -> Iterator[Send]:
        dtype = self._dtype(entry.name)
        for region in routes.cut(entry.region, self._limit):
            rows = routes.select(values, held, region, dtype.itemsize)
            yield Send(receiver, msgspec.structs.replace(entry, region=region), rows, dtype)

    def _gather(self, turn: list[list[list[str]]]) -> dict[str, torch.Tensor]:
        """The whole tensors that are this rank's to send in a turn."""
        joint, rank = self._joint, self._joint.call.rank
        sources = [[source for unit in units for source in sources_of(self._tensors[unit[0]])] for units in turn]
        placed = joint.holdings.collect([list(filter(joint.holdings.is_placed, each)) for each in sources])
        read: dict[RankTensor, list[torch.Tensor]] = {}
        for root, each in enumerate(sources):
            for source in each:
                if not joint.holdings.is_placed(source):  # Only its framework can gather it, and does so on all ranks.
                    values = joint.read(source)
                    if root == rank:
                        read.setdefault(source, []).append(values.clone())
                elif root == rank:
                    read.setdefault(source, []).append(placed.pop(0))

        def whole(tensor: ModelTensor) -> torch.Tensor:
            return tensor.merge(lambda each: read[each].pop()) if isinstance(tensor, LoraWeight) else read[tensor].pop()

        wholes: dict[str, torch.Tensor] = {}
        for unit in turn[rank]:
            if isinstance(first := self._tensors[unit[0]], Converted):
                outputs = first.conversion.run(whole)
                wholes |= {name: outputs[cast(Converted, self._tensors[name]).name] for name in unit}
            else:
                wholes[unit[0]] = whole(first)
        return wholes

    def _parts(self, name: str, boxes: list[Box], with_values: bool) -> Iterator[tuple[str, Region, torch.Tensor]]:
        """Under the server's names, the regions that these boxes become. Quantizing waits until values are wanted."""
        for box in boxes:
            if not (quantizer := self._quantizers.get(name)):
                outputs = {name: box}
            else:
                places = quantizer.regions(box.start, box.data.shape) or {}
                values = quantizer.quantize(box.data, box.start) if with_values else {}
                outputs = {
                    output: Box(start, values[output] if with_values else torch.empty(shape, device="meta"))
                    for output, (start, shape) in places.items()
                }
            for output, each in outputs.items():
                for region, rows in as_regions(each, self.specs[output].shape, self._dtype(output).itemsize):
                    yield output, region, rows

    def _boxes(self, name: str) -> list[Box] | None:
        """This rank's boxes of a tensor, or None if it has to be gathered."""
        tensor = self._tensors[name]
        boxes = self._converted(tensor.conversion)[tensor.name] if isinstance(tensor, Converted) else self._of(tensor)
        if boxes is None or not (quantizer := self._quantizers.get(name)):
            return boxes
        if any(quantizer.regions(start, data.shape) is None for start, data in boxes):
            return None
        bands, height = [], quantizer.block[0]
        for (top, left), data in (box for box in boxes if box.data.numel()):  # Quantized a band at a time.
            step = max(self._limit // (height * data.shape[1]), 1) * height
            bands += [Box((top + row, left), data[row : row + step]) for row in range(0, len(data), step)]
        return bands

    def _of(self, tensor: ModelTensor) -> list[Box] | None:
        source, *factors = sources_of(tensor)
        return None if factors else self._joint.holdings.boxes[source]

    def _converted(self, conversion: Conversion) -> dict[str, list[Box] | None]:
        """Convert tensors without values. An output that is a view of an input shows where that input's boxes go."""
        if conversion not in self._views:
            inputs = {
                each: torch.empty(each.spec.shape, dtype=each.spec.dtype, device="meta")
                for each in conversion.inputs.values()
            }
            by_storage = {empty.untyped_storage()._cdata: each for each, empty in inputs.items()}
            self._views[conversion] = views = {}
            for name, view in conversion.run(inputs.__getitem__).items():
                source = by_storage.get(view.untyped_storage()._cdata)
                boxes = self._of(source) if source and source.spec.dtype == view.dtype else None
                views[name] = seen_through(view, source.spec.shape, boxes) if source and boxes is not None else None
        return self._views[conversion]

    def _dtype(self, output: str) -> torch.dtype:
        spec: Spec = self._manifest.specs.get(output) or self._manifest.spec(output) or self.specs[output]
        return spec.dtype
