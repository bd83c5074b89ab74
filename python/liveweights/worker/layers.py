"""Cuts a model into layers by where its loader puts each tensor, since a checkpoint's names need not be the model's."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import UntypedStorage

from liveweights.core.tensors import Spec
from liveweights.worker.model import layout_of, span_of
from liveweights.worker.plan import Block
from liveweights.worker.trace import Trace, trace
from liveweights.worker.twin import ModelSlot, Twin

_TOP = ""
"""Stands for the layer of all that is in no numbered one: embeddings, the last norm and the head."""
_NUMBERED = re.compile(r"(\d+:)?(.*?\.)??\d+(?=\.|$)")


class Placed(NamedTuple):
    """A block whose `at` counts from the start of the tensor in `slot`, be that the twin's or the live one."""

    slot: ModelSlot
    block: Block

    def within(self, tensor: torch.Tensor) -> Block:
        span = span_of(tensor)
        return self.block._replace(storage=span.storage, at=span.start + self.block.at)


@dataclass(kw_only=True)
class LoaderRoutes:
    """Where one rank's loader takes each tensor."""

    reached: dict[str, set[ModelSlot]]
    placed: dict[str, list[Placed]]
    """For the tensors that are only copied, to a slot that the live model has too."""
    computed: set[str]
    dtypes: dict[str, torch.dtype]
    """Of the memory that each was copied to."""


@dataclass(frozen=True, kw_only=True)
class Layer:
    """The tensors that this rank loads into one layer, and its modules, in an order that like layers share."""

    names: list[str]
    paths: list[str]
    clusters: list[tuple[list[str], set[str]]]
    """The names that share modules, with the paths of those."""
    kind: Hashable
    """Equal for layers that load alike."""


def find_routes(twin: Twin, specs: Mapping[str, Spec], likely_unused: Set[str]) -> LoaderRoutes:
    with twin.opened(twin.modules, hollow=True):
        slots: dict[UntypedStorage, dict[ModelSlot, torch.Tensor]] = defaultdict(dict)
        for slot, value in twin.values(twin.modules).items():
            if isinstance(value, torch.Tensor):
                slots[value.untyped_storage()][slot] = value.detach()
        foreign = twin.foreign_storages() - slots.keys()
        traced = trace(twin.model, specs, likely_unused)
    return _routes(twin, traced, slots, foreign)


def _routes(
    twin: Twin,
    traced: Trace,
    slots: Mapping[UntypedStorage, dict[ModelSlot, torch.Tensor]],
    foreign: set[UntypedStorage],
) -> LoaderRoutes:
    homes = {storage: _homes(twin, tensors) for storage, tensors in slots.items()}
    routes = LoaderRoutes(reached={}, placed={}, computed=set(traced.computed), dtypes=traced.dtypes)
    for name, storages in traced.reached.items():
        if storages <= foreign:
            routes.computed.discard(name)
            continue
        if reached := {slot for storage in storages for slot in slots.get(storage, ())}:
            routes.reached[name] = reached
        if not all(storage in slots or storage in foreign for storage in storages):  # It went through a temporary.
            routes.computed.add(name)
        places = [
            [
                Placed(slot, block._replace(at=block.at - start))
                for slot, start, stop in homes.get(block.storage, ())
                if start <= block.at and block.span.end <= stop
            ]
            for block in traced.blocks.get(name, ())
            if block.storage not in foreign
        ]
        if name not in routes.computed and all(places):
            routes.placed[name] = [placed for each in places for placed in each]
    return routes


def _homes(twin: Twin, tensors: Mapping[ModelSlot, torch.Tensor]) -> list[tuple[ModelSlot, int, int]]:
    """One slot for each place where the live model has a storage's bytes, with the range of them."""
    homes: dict[object, list[tuple[ModelSlot, int, int]]] = {}
    for slot, live in twin.live_tensors(tensors).items():
        ours, theirs = span_of(tensors[slot]), span_of(live)
        if ours.stop - ours.start == theirs.stop - theirs.start and live.device == twin.device:
            homes.setdefault((theirs.storage, theirs.start - ours.start), []).append((slot, ours.start, ours.stop))
    return [max(aliases, key=lambda home: home[2] - home[1]) for aliases in homes.values()]


def cut(twin: Twin, specs: Mapping[str, Spec], routes: LoaderRoutes, unrouted: Set[str]) -> list[Layer]:
    """`unrouted` tensors are used in a way that the trace cannot follow, such as by `item()`."""
    modules = {name: {slot.path for slot in slots} for name, slots in routes.reached.items() if name in specs}
    paths_in: dict[str, list[str]] = defaultdict(list)
    for path in twin.modules:
        paths_in[_layer_of(path)].append(path)
    beside = {name.rpartition(".")[0]: paths for name, paths in modules.items()}
    layers = {name: set(map(_layer_of, paths)) for name, paths in modules.items()}
    by_prefix = {_layer_of(name): each for name, each in layers.items()}
    for name in unrouted:
        modules[name] = beside.get(name.rpartition(".")[0], set())
        layers[name] = set(map(_layer_of, modules[name])) or by_prefix.get(_layer_of(name)) or _guess(name, paths_in)
    taken = {path for paths in modules.values() for path in paths}
    # A loader may derive a tensor of the root from a layer's weights.
    around = [path for path in paths_in[_TOP] if path not in taken]
    found = []
    for names, keys in _connected(layers):
        names.sort(key=lambda name: (name.removeprefix(_layer_of(name)), name))
        paths = list(dict.fromkeys([*(path for key in sorted(keys) for path in paths_in[key]), *around]))
        clusters = _connected({name: modules[name] for name in names})
        found.append(Layer(names=names, paths=paths, clusters=clusters, kind=_kind(twin, specs, routes, names, paths)))
    return found


def _layer_of(name: str) -> str:
    numbered = _NUMBERED.match(name)
    return numbered[0] if numbered else _TOP


def _guess(name: str, layers: Iterable[str]) -> set[str]:
    """The layers whose paths end like the name's, in "layers.3" for instance."""
    tail = _layer_of(name).split(".")[-2:]
    return {layer for layer in layers if layer.partition(":")[2].split(".")[-2:] == tail} or {_TOP}


def _connected(links: Mapping[str, set[str]]) -> list[tuple[list[str], set[str]]]:
    """Sets of names that are linked through common nodes, with those nodes. Names without any form one set."""
    merged: dict[str, frozenset[str]] = {}
    for nodes in dict.fromkeys(map(frozenset, links.values())):
        whole = nodes.union(*(merged.get(node, ()) for node in nodes))
        merged |= dict.fromkeys(whole, whole)
    sets = defaultdict(list)
    for name, linked in links.items():
        sets[merged[next(iter(linked))] if linked else frozenset()].append(name)
    return [(names, set(nodes)) for nodes, names in sets.items()]


def _kind(twin: Twin, specs: Mapping[str, Spec], routes: LoaderRoutes, names: list[str], paths: list[str]) -> Hashable:
    number = {path: index for index, path in enumerate(paths)}
    tensors = tuple(
        (
            name.removeprefix(_layer_of(name)),
            specs[name],
            frozenset((number[path], key) for path, key in routes.reached.get(name, ())),
            tuple((slot.key, block.region, block.at, block.pad) for slot, block in routes.placed.get(name, ())),
        )
        for name in names
    )
    classes = tuple(
        (type(each), *map(type, twin.model.methods(each))) for each in (twin.modules[path] for path in paths)
    )
    served = frozenset((number[slot.path], slot.key, layout_of(live)) for slot, live in twin.served_in(paths).items())
    return tensors, classes, served
