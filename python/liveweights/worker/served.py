"""A model as it is being served: how it loads, what is known of its values, and reading them back."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from liveweights.core.digest import total
from liveweights.core.manifest import is_plain_float
from liveweights.errors import Kind, UpdateRefused
from liveweights.protocol import Condition, Digests, Method, Role, worst
from liveweights.worker.model import Addresses, Model, storages_of
from liveweights.worker.plan import Share, Span
from liveweights.worker.survey import Survey, fingerprints

# They are answered as JSON, at about 20 bytes each.
MAX_VALUES = 1 << 26
# Stands for the tensors of a model that has no manifest.
EVERYTHING = "every tensor"


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What a commit changes in a model's record, and a rollback puts back."""

    version: str | None
    digest: str | None = None
    """None after a write that was not hashed, until the weights are read back."""
    dummy: bool = False
    not_rewritten: frozenset[str] = frozenset()
    """The tensors that a stock client has not yet sent again, while it sends a model in several calls."""


@dataclass(kw_only=True)
class Served:
    """One rank's record of the target or of the draft. Only the scheduler's thread changes it."""

    role: Role
    model: Model
    survey: Survey
    method: Method
    """The survey's, unless a setting or a lack of room asks for a more general one."""
    contents: Contents
    condition: Condition = "ready"
    """A resume leaves it "unwritten", and a failed write in place "damaged". Both end once `unwritten` is empty."""
    unwritten: set[str] = field(default_factory=set)
    unpaired: dict[str, torch.Tensor] = field(default_factory=dict)
    """Tensors of unframed buckets that the loader takes only together with another, which has not come yet."""
    unpacked: Addresses | None = None
    """Set from the undoing of post-processing until it has run again, so that it never runs twice in a row."""
    awaits_packing: bool = False
    """Whether unframed buckets have been loaded since post-processing last ran."""
    _can_unpack: bool | None = None
    """Whether the model's `unpack` changes anything. Most quantization methods have none."""

    @functools.cached_property
    def needed(self) -> frozenset[str]:
        """The tensors that make this rank whole. With expert parallelism, a sender may give it no others."""
        return self.survey.manifest.required - self.survey.plan.elsewhere

    @functools.cached_property
    def _maybe_repacked(self) -> frozenset[str]:
        """In a quantized checkpoint, the tensors of the quantized modules. In any other, those with no copy plan."""
        specs = self.survey.manifest.specs
        quantized = {name.rpartition(".")[0] for name, spec in specs.items() if not is_plain_float(spec)}
        if quantized and not self.survey.plan.blocks:
            return frozenset(name for name in self.needed if name.rpartition(".")[0] in quantized)
        return self.needed - self.survey.plan.blocks.keys()

    @property
    def readable(self) -> bool:
        """Whether every tensor can be read back out of serving memory, so that the model has a digest."""
        return bool(self.survey.plan.blocks) and self.survey.manifest.required <= self.survey.plan.blocks.keys()

    def lose(self, condition: Condition) -> None:
        """From now on the model is not served, until every tensor has been written again."""
        self.condition, self.unwritten = condition, set(self.needed or [EVERYTHING])
        self.contents = replace(self.contents, digest=None, not_rewritten=frozenset())
        self.unpaired.clear()

    def wrote(self, names: Iterable[str]) -> None:
        if self.unwritten:
            self.unwritten.difference_update(names)
        if not self.unwritten:
            self.condition = "ready"

    def forget_digest(self) -> None:
        self.contents = replace(self.contents, digest=None)

    def unpack(self) -> None:
        """Make the weights fit for the loader again, as far as the model can."""
        self.unpacked = Addresses(self.model.modules)
        self.model.unpack()

    def pack(self) -> None:
        """Post-process what was loaded, and keep the addresses that CUDA graphs read."""
        addresses, self.unpacked, self.awaits_packing = self.unpacked, None, False
        self.model.pack()
        if addresses:
            addresses.move_back()

    def unpack_to_rewrite(self, names: set[str]) -> None:
        """Before an unframed bucket with these tensors. If the model holds any of them repacked, it stops being served.

        Post-processing takes all tensors at once. So it runs, and the model is served again, when all have come.
        """
        survey = self.survey
        if self.unpacked or survey.method != "in_place" or names.isdisjoint(self._maybe_repacked):
            return
        if survey.repacks or self._can_unpack:
            self.unpack()
        elif self._can_unpack is None:
            before = self.fingerprint()
            self.unpack()
            self._can_unpack = self.fingerprint() != before
        if survey.repacks or self._can_unpack:
            self.unwritten |= self._maybe_repacked
            self.condition = worst([self.condition, "unwritten"])
        else:
            self.unpacked = None

    def fingerprint(self) -> object:
        """Stands for the layout and the bytes of this rank's parameters, also where they have no digest."""
        parameters = [parameter for module in self.model.modules for parameter in module.parameters()]
        layouts = [(each.shape, each.stride(), each.dtype) for each in parameters]
        return layouts, fingerprints(list(map(Span.whole, storages_of(parameters))))

    def read(self) -> Share | None:
        """This rank's share of the digest of what is in serving memory."""
        return Share.sum(self.survey.plan.read(list(self.survey.manifest.required))) if self.readable else None

    def read_each(self) -> list[Share]:
        """The same for each tensor that can be read."""
        return self.survey.plan.read(list(self.survey.plan.blocks))

    def combine(self, ranks: list[list[Share]]) -> Digests:
        """Add up every rank's `read_each`. This also brings the model's own digest up to date."""
        totals = zip(self.survey.plan.blocks, map(Share.sum, zip(*ranks, strict=True)), strict=True)
        tensors = {name: None if share.skew else share.digest for name, share in totals}
        required = [tensors.get(name) for name in self.survey.manifest.required]
        is_known = self.readable and None not in required
        self.contents = replace(self.contents, digest=total(filter(None, required)) if is_known else None)
        return Digests(tensors=tensors)

    def can_fetch(self, name: str) -> bool:
        parts = self.survey.manifest.parts(name)
        return bool(parts) and all(part in self.survey.plan.blocks for part in parts)

    def fetch(self, name: str, rows: int) -> torch.Tensor:
        """The bytes of a tensor's first rows, with zeros for what other ranks hold."""
        manifest, spec = self.survey.manifest, self.survey.manifest.spec(name)
        assert spec is not None
        whole = torch.cat([self.survey.plan.fetch(part) for part in manifest.parts(name)])
        first = whole.view(spec.shape[0] if spec.shape else 1, -1)[:rows]
        if first.numel() > MAX_VALUES * spec.dtype.itemsize:
            message = f"{name}: at most {MAX_VALUES} values can be read at once. Lower truncate_size."
            raise UpdateRefused(message, Kind.LIMIT)
        return first.clone()

    def to_rows(self, name: str, ranks: list[torch.Tensor]) -> list[Any]:
        """Join every rank's `fetch` into lists of numbers."""
        spec = self.survey.manifest.spec(name)
        assert spec is not None
        values = functools.reduce(torch.bitwise_or, ranks).view(spec.dtype)
        return values.view(len(values), *spec.shape[1:]).float().tolist()


def digest_of(shares: list[Share | None]) -> str | None:
    """From every rank's share. There is none where a rank cannot say, or where replicated elements differ."""
    whole = Share.sum(share or Share() for share in shares)
    return None if None in shares or whole.skew else total([whole.digest])
