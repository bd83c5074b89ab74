"""At start-up, learn on the twin how a model loads: trace a copy plan, prove it, and group what is left.

Serving memory is only read.
"""

import functools
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import UntypedStorage

from liveweights.core.digest import tensor_digest
from liveweights.core.manifest import Manifest, is_plain_float, is_static_scale
from liveweights.core.tensors import Spec
from liveweights.errors import some
from liveweights.protocol import Method
from liveweights.worker.layers import Layer, LoaderRoutes, cut, find_routes
from liveweights.worker.ledger import Ledger
from liveweights.worker.model import Model, storages_of
from liveweights.worker.plan import Plan, share_out
from liveweights.worker.proof import Proof, Unfit, like
from liveweights.worker.twin import TensorGroup, Twin

logger = logging.getLogger(__name__)

T = TypeVar("T")
METHODS: tuple[Method, ...] = ("plan", "loader", "in_place")
"""From the fastest to the most general. With "loader", some tensors have no copy plan."""
Gather = Callable[[Any], list[Any]]


@dataclass(frozen=True, kw_only=True)
class Survey:
    """What start-up has learnt of one model on one rank. It never changes afterwards."""

    manifest: Manifest
    plan: Plan
    """Of the tensors that are served as they were sent, and so can be read back."""
    method: Method
    storages: Sequence[UntypedStorage]
    """What an update can change."""
    twin: Twin | None = None
    groups: Sequence[TensorGroup] = ()
    ledger: Ledger | None = None
    """For the tensors that the plan lacks, if there are any."""

    @classmethod
    def blind(cls, manifest: Manifest) -> "Survey":
        """For a model that has no twin. It has no plan either, and its own loader writes it in place."""
        return cls(manifest=manifest, plan=Plan(manifest.specs, {}), method="in_place", storages=())

    @functools.cached_property
    def group_of(self) -> dict[str, TensorGroup]:
        return {name: group for group in self.groups for name in group.names}

    @functools.cached_property
    def copied(self) -> frozenset[str]:
        """The tensors that the copy plan stages. The twin may derive others from them."""
        return frozenset(self.plan.blocks).difference(*(group.names for group in self.groups if not group.derives))

    @functools.cached_property
    def makers(self) -> dict[UntypedStorage, list[TensorGroup]]:
        """For each storage that the copy plan does not stage, the groups that do."""
        makers = defaultdict(list)
        for group in self.groups:
            for storage in storages_of(self.outputs_of(group)) if not group.derives else ():
                makers[storage].append(group)
        return dict(makers)

    def outputs_of(self, group: TensorGroup) -> list[torch.Tensor]:
        return list(self.twin.live_tensors(group.outputs).values()) if self.twin else []

    @functools.cached_property
    def elsewhere(self) -> frozenset[str]:
        """The tensors that only other ranks hold."""
        unplanned = self.ledger.copies if self.ledger else {}
        return self.plan.elsewhere | {name for name, copies in unplanned.items() if copies < 0}


def survey(
    model: Model,
    manifest: Manifest,
    gather: Gather,
    rank: int,
    shared: Set[UntypedStorage] = frozenset(),
    *,
    by_twin: bool = False,
    dummy: bool = False,
    likely_unused: frozenset[str] = frozenset(),
) -> Survey:
    """All ranks call this together, before serving, and get the same method and manifest.

    `manifest` is the start-up checkpoint's. `shared` storages belong to another role, which alone updates them.
    `by_twin` leaves nothing for the copy plan to write, and `dummy` says that the checkpoint was not loaded.
    """
    try:
        twin = _together(gather, lambda: Twin(model, shared))
        refined, routes, unrouted = _trace(twin, manifest, gather, likely_unused)
        found = _prove(twin, refined, routes, unrouted, gather, rank, by_twin)
    except Unfit as reason:
        logger.warning("Updates are written in place, by the live model's loader. %s", reason)
        return Survey.blind(replace(manifest, optional=likely_unused))
    if found.ledger and not dummy:
        found.ledger.start(_checkpoint_digests(model, found.manifest, list(found.ledger.copies), gather, rank))
    parameters = storages_of(parameter for module in model.modules for parameter in module.parameters())
    return replace(
        found, storages=[each for each in dict.fromkeys([*parameters, *found.storages]) if each not in shared]
    )


def _together(gather: Gather, work: Callable[[], T]) -> T:
    """Raises `Unfit` on every rank if the work fails on any."""
    results, reason = [], None
    try:
        results.append(work())
    except Unfit as error:
        reason = str(error)
    except Exception as error:  # A model's constructor and loader may do anything.
        logger.warning("The twin failed.", exc_info=True)
        reason = f"The twin failed with {error!r}."
    if reasons := list(filter(None, gather(reason))):
        raise Unfit(reasons[0])
    return results[0]


def _trace(
    twin: Twin, manifest: Manifest, gather: Gather, likely_unused: Set[str]
) -> tuple[Manifest, LoaderRoutes, set[str]]:
    """Add what the trace shows: served dtypes, tensors that the loader ignores, and those that only a draft takes.

    Also returns the tensors that this rank uses, and that no rank was seen to put anywhere.
    """
    if as_fp8 := manifest.as_fp8():
        # A loader refuses to round what it is given, and 8 bits fit anywhere.
        held = gather(_together(gather, lambda: find_routes(twin, as_fp8, likely_unused)).dtypes)
        manifest = manifest.with_scales({name: dtype for theirs in held for name, dtype in theirs.items()})
    routes = _together(gather, lambda: find_routes(twin, manifest.specs, likely_unused))
    in_first = {name for name, slots in routes.reached.items() if any(slot.path[:2] == "0:" for slot in slots)}
    ranks = gather((routes.dtypes, routes.computed, set(routes.reached), in_first))
    dtypes = {name: dtype for theirs, *_ in ranks for name, dtype in theirs.items()}
    computed, reached, in_first = (set().union(*(theirs[column] for theirs in ranks)) for column in (1, 2, 3))
    specs = {}
    for name, spec in manifest.specs.items():
        if name in reached or name in computed:
            served = Spec(spec.shape, dtypes.get(name, spec.dtype))
            is_cast = name not in computed and is_plain_float(spec) and is_plain_float(served)
            specs[name] = served if is_cast else spec
            if name in computed or served.dtype.itemsize != specs[name].dtype.itemsize:
                routes.placed.pop(name, None)
    is_known = specs.keys() | {alias for alias, name in manifest.aliases.items() if name in specs}
    refined = replace(
        manifest,
        specs=specs,
        optional=frozenset((reached - in_first) | ((computed - reached) & likely_unused)),
        ignored=frozenset({*manifest.specs, *manifest.aliases} - is_known),
        aliases={alias: name for alias, name in manifest.aliases.items() if name in specs},
    )
    return refined, routes, routes.computed - reached


def _prove(
    twin: Twin, manifest: Manifest, routes: LoaderRoutes, unrouted: set[str], gather: Gather, rank: int, by_twin: bool
) -> Survey:
    specs = manifest.specs
    live = twin.live_tensors(twin.live)
    mine = {name: [placed.within(live[placed.slot]) for placed in each] for name, each in routes.placed.items()}
    regions = gather({name: [block.region for block in blocks] for name, blocks in mine.items()})
    blocks = share_out(specs, mine, regions, rank).blocks
    layers = _together(gather, lambda: cut(twin, specs, routes, unrouted))
    # Like layers are proved once.
    samples = {layer.kind: layer for layer in layers}
    proofs = _together(
        gather, lambda: {kind: Proof(twin, each, specs, routes.placed) for kind, each in samples.items()}
    )
    pairs = [(layer, proofs[layer.kind]) for layer in layers]
    failed = {name for layer, proof in pairs for name, ours in _aligned(layer, proof) if ours not in proof.copied}
    unplanned = set().union(*gather(failed), specs.keys() - blocks.keys())
    groups = _together(gather, lambda: _groups(pairs, specs.keys() if by_twin else unplanned))

    held = unplanned & {name for layer in layers for name in layer.names}
    tied = {name for group in groups if not all(map(is_static_scale, group.names)) for name in group.names}
    outputs = [slot for group in groups for slot in group.outputs]
    ranks = gather((held, set(filter(is_static_scale, tied))))
    holders, earlier = (Counter(name for theirs, *_ in each for name in theirs) for each in (ranks, ranks[:rank]))
    copies = {name: -1 if name not in held else 0 if name in earlier else holders[name] for name in sorted(unplanned)}
    static = set(filter(is_static_scale, specs)).difference(*(theirs for _, theirs in ranks))
    if unplanned:
        logger.info("The twin loads these tensors, since they are not served as they are: %s.", some(copies))
    plan = Plan(specs, {name: each for name, each in blocks.items() if name not in unplanned})
    ledger = Ledger(twin, groups, copies) if unplanned else None
    changing = [*twin.live_tensors(outputs).values(), *([ledger.table] if ledger else [])]
    return Survey(
        manifest=replace(manifest, optional=manifest.optional | static),
        plan=plan,
        method="loader" if unplanned or by_twin else "plan",
        storages=[*plan.contents, *storages_of(changing)],
        twin=twin,
        groups=groups,
        ledger=ledger,
    )


def _aligned(layer: Layer, proof: Proof) -> list[tuple[str, str]]:
    """Each name of a layer, with the one in its place in the like layer that was proved."""
    return list(zip(layer.names, proof.layer.names, strict=True))


def _groups(layers: list[tuple[Layer, Proof]], unplanned: Set[str]) -> list[TensorGroup]:
    groups, groups_of = [], functools.cache(Proof.groups)
    for layer, proof in layers:
        theirs = frozenset(ours for name, ours in _aligned(layer, proof) if name in unplanned)
        groups += [like(group, proof.layer, layer) for group in groups_of(proof, theirs)]
    if twice := [
        slot for slot, count in Counter(slot for each in groups for slot in each.outputs).items() if count > 1
    ]:
        raise Unfit(f"These are computed from several layers: {some(map(str, twice))}.")
    return groups


def _checkpoint_digests(
    model: Model, manifest: Manifest, names: list[str], gather: Gather, rank: int
) -> Mapping[str, int]:
    """The ranks share the reading. What cannot be read has no digest until it is updated."""
    digests = {}
    try:
        for name, tensor in model.checkpoint(names[rank :: len(gather(None))]):
            spec = manifest.specs[name]
            if Spec.of(tensor) == spec or (is_plain_float(Spec.of(tensor)) and is_plain_float(spec)):
                digests[name] = tensor_digest(name, tensor.to(spec.dtype))
    except Exception as error:  # SGLang starts from more places and formats than can be read here.
        logger.info("The start-up checkpoint cannot be read, so there is no digest until an update: %s", error)
    return {name: digest for theirs in gather(digests) for name, digest in theirs.items()}
