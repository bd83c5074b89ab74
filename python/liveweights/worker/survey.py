"""At start-up, learn how a model loads: trace a copy plan, then prove it against the loader on random values."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import UntypedStorage

from liveweights.core.digest import scan, tensor_digest
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import Spec
from liveweights.errors import some
from liveweights.protocol import Method
from liveweights.worker.model import Model, all_storages, bindings_restored, storages_of
from liveweights.worker.plan import Plan, Share, Span, share_out
from liveweights.worker.stash import Stash
from liveweights.worker.trace import Trace, trace

logger = logging.getLogger(__name__)

METHODS: tuple[Method, ...] = ("plan", "loader", "in_place")
"""From the fastest to the most general."""
Gather = Callable[[Any], list[Any]]
# A prime, so that no two rows or shards of a tensor repeat each other.
_NOISE = 1_048_573


@dataclass(frozen=True, kw_only=True)
class Survey:
    """What start-up has learnt of one model on one rank. It never changes afterwards."""

    manifest: Manifest
    plan: Plan
    method: Method
    storages: Sequence[UntypedStorage]
    """What an update can change."""
    repacks: bool = False
    """Whether post-processing was seen to change what the loader had written."""

    @classmethod
    def blind(cls, manifest: Manifest) -> "Survey":
        """For a model whose loader cannot be tried out. It has no plan, and is written in place."""
        return cls(manifest=manifest, plan=Plan(manifest.specs, {}), method="in_place", storages=())


def survey(
    model: Model, manifest: Manifest, gather: Gather, rank: int, shared: Set[UntypedStorage] = frozenset()
) -> Survey:
    """All ranks call this together, before serving, and get the same method and manifest. The model is left as it was.

    `manifest` is the start-up checkpoint's. `shared` storages belong to another role, which alone updates them.
    """
    storages = all_storages(model.modules)
    primary = set(all_storages(model.modules[:1]))
    stash = Stash(map(Span.whole, storages))
    try:
        with bindings_restored(model.modules) as moved:
            traced = _trace(model, manifest.specs, set(storages), shared)
            manifest = _refine(manifest, traced, primary, gather)
            computed = set().union(*gather(traced.computed))
            mine = {name: blocks for name, blocks in traced.blocks.items() if name not in computed}
            regions = gather({name: [block.region for block in blocks] for name, blocks in mine.items()})
            plan = share_out(manifest.specs, mine, regions, rank)
            return _prove(model, manifest, plan, [s for s in storages if s not in shared], moved, gather)
    finally:
        stash.restore()


def _trace(model: Model, specs: Mapping[str, Spec], held: set[UntypedStorage], shared: Set[UntypedStorage]) -> Trace:
    try:
        model.unpack()
        traced = trace(model, specs)
    except Exception:  # A loader may do anything with its tensors, and then has no plan.
        logger.info("The loader cannot be traced, so there is no copy plan.", exc_info=True)
        return Trace(computed=set(specs))
    traced.computed.update(name for name, blocks in traced.blocks.items() if any(b.storage not in held for b in blocks))
    kept = {name: [block for block in blocks if block.storage not in shared] for name, blocks in traced.blocks.items()}
    return replace(traced, blocks={name: blocks for name, blocks in kept.items() if blocks})


def _refine(manifest: Manifest, traced: Trace, primary: set[UntypedStorage], gather: Gather) -> Manifest:
    """Add what the trace shows: served dtypes, tensors that the loader ignores, and those that only a draft takes."""
    used = {name: traced.dtypes[name] for name in traced.blocks} | dict.fromkeys(traced.computed)
    needed = traced.computed | {
        name for name, blocks in traced.blocks.items() if any(b.storage in primary for b in blocks)
    }
    dtypes: dict[str, torch.dtype | None] = {}
    for their_used, their_needed in gather((used, needed)):
        dtypes |= their_used
        needed = needed | their_needed
    specs = {
        name: Spec(spec.shape, dtypes[name] or spec.dtype) for name, spec in manifest.specs.items() if name in dtypes
    }
    return replace(
        manifest,
        specs=specs,
        optional=frozenset(name for name in specs if name not in needed),
        ignored=frozenset(
            name for name in (*manifest.specs, *manifest.aliases) if manifest.aliases.get(name, name) not in specs
        ),
        aliases={alias: name for alias, name in manifest.aliases.items() if name in specs},
    )


def _prove(
    model: Model,
    manifest: Manifest,
    plan: Plan,
    storages: list[UntypedStorage],
    moved: Callable[[], bool],
    gather: Gather,
) -> Survey:
    gaps = [gap for storage in storages for gap in plan.gaps(storage)]
    sent: dict[str, int] = {}
    before = after = fingerprints(gaps)
    repacks = False
    try:
        model.load(_noise(manifest.specs, sent, storages[0].device))
        after, loaded = fingerprints(gaps), fingerprints(list(map(Span.whole, storages)))
        loader_moves = moved()
        model.pack()
        repacks = moved() > loader_moves or loaded != fingerprints(list(map(Span.whole, storages)))
        needs_live_memory = repacks or loader_moves
    except Exception:  # The loader knows its own checkpoints; it may still take them in place.
        logger.warning("The loader failed on random values, so updates are written in place.", exc_info=True)
        needs_live_memory = True
    derived = [gap.storage for gap, old, new in zip(gaps, before, after, strict=True) if old != new]

    names = list(plan.blocks)
    # Memory that the model has let go of still holds what was loaded, and says nothing of what is served.
    held = set(all_storages(model.modules))
    mine = [
        share if all(block.storage in held for block in plan.blocks[name]) else Share(skew=1)
        for name, share in zip(names, plan.read(names), strict=True)
    ]
    ranks = gather((mine, needs_live_memory, bool(derived)))
    read = map(Share.sum, zip(*(shares for shares, _, _ in ranks), strict=True))
    proved = {
        name: plan.blocks[name] for name, share in zip(names, read, strict=True) if share == Share(sent.get(name, -1))
    }
    method: Method = "plan"
    if any(in_place for _, in_place, _ in ranks):
        method = "in_place"
    elif any(derives for _, _, derives in ranks) or len(proved) < len(manifest.specs):
        method = "loader"
        unproved = some(name for name in manifest.specs if name not in proved) or "none"
        logger.info("No copy plan. Not plainly copied: %s. Storages with derived values: %d.", unproved, len(derived))
    parameters = set(storages_of(parameter for module in model.modules for parameter in module.parameters()))
    changing = {*parameters, *derived, *plan.contents}
    return Survey(
        manifest=manifest,
        plan=Plan(manifest.specs, proved),
        method=method,
        storages=[storage for storage in storages if storage in changing],
        repacks=any(gather(repacks)),
    )


def _noise(specs: Mapping[str, Spec], sent: dict[str, int], device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    """The same values on every rank, and different ones for each tensor. Notes each tensor's digest in `sent`.

    They are views of one pool, since a loader may hold them all at once, and a rank has no room for a whole model.
    """
    noise = torch.rand(_NOISE, generator=torch.Generator().manual_seed(0)).to(device) + 0.5
    pools = {}
    for dtype in {spec.dtype for spec in specs.values()}:
        largest = max(spec.numel for spec in specs.values() if spec.dtype == dtype)
        pools[dtype] = (noise if dtype.is_floating_point else noise * 64).to(dtype).repeat(largest // _NOISE + 2)
    for index, (name, spec) in enumerate(specs.items()):
        tensor = pools[spec.dtype][index * 7919 % _NOISE :][: spec.numel].view(spec.shape)
        sent[name] = tensor_digest(name, tensor)
        yield name, tensor


def fingerprints(spans: list[Span]) -> list[int]:
    """A hash of the bytes of each."""
    return [result.digest for result in scan([span.reading() for span in spans])]
