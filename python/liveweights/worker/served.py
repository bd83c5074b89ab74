"""A model as it is being served: how it loads, what is known of its values, and reading them back."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from msgspec import msgpack

from liveweights.core.digest import total
from liveweights.core.kernels import Array
from liveweights.core.manifest import is_plain_float
from liveweights.errors import Kind, UpdateRefused
from liveweights.ops import TensorDigests
from liveweights.protocol import Condition, Method, Role, worst
from liveweights.worker.ledger import CHANGED
from liveweights.worker.model import Addresses, Model, fingerprint_of
from liveweights.worker.plan import Share
from liveweights.worker.survey import Survey
from liveweights.worker.twin import TensorGroup
from liveweights.worker.waiting import Waiting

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
    waiting: Waiting = field(default_factory=Waiting)
    """Tensors of unframed buckets that are loaded only together with others, which have not come yet."""
    arrived: dict[TensorGroup, set[str]] = field(default_factory=lambda: defaultdict(set))
    """Their names, by the twin's groups."""
    unpacked: Addresses | None = None
    """Only without a twin. Set from the undoing of post-processing until it has run again, which it does once."""
    awaits_packing: bool = False
    """Whether unframed buckets have been loaded since post-processing last ran."""
    _can_unpack: bool | None = None
    """Whether the model's `unpack` changes anything. Most quantization methods have none."""

    @functools.cached_property
    def needed(self) -> frozenset[str]:
        """The tensors that make this rank whole. With expert parallelism, a sender may give it no others."""
        return self.survey.manifest.required - self.survey.elsewhere

    @functools.cached_property
    def _maybe_repacked(self) -> frozenset[str]:
        """In a quantized checkpoint, the tensors of the quantized modules. In any other, all."""
        specs = self.survey.manifest.specs
        quantized = {name.rpartition(".")[0] for name, spec in specs.items() if not is_plain_float(spec)}
        return frozenset(name for name in self.needed if not quantized or name.rpartition(".")[0] in quantized)

    @property
    def readable(self) -> bool:
        """Whether serving memory can be checked against every tensor, so that the model has a digest."""
        return bool(self.survey.plan.blocks or self.survey.ledger)

    def lose(self, condition: Condition) -> None:
        """From now on the model is not served, until every tensor has been written again."""
        self.condition, self.unwritten = condition, set(self.needed or [EVERYTHING])
        self.contents = replace(self.contents, digest=None, not_rewritten=frozenset())
        self.stop_waiting()

    def stop_waiting(self) -> None:
        self.waiting.clear()
        self.arrived.clear()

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
        if self.unpacked or self.survey.twin or names.isdisjoint(self._maybe_repacked):
            return
        if self._can_unpack:
            self.unpack()
        elif self._can_unpack is None:
            before = self.fingerprint()
            self.unpack()
            self._can_unpack = self.fingerprint() != before
        if self._can_unpack:
            self.unwritten |= self._maybe_repacked
            self.condition = worst([self.condition, "unwritten"])
        else:
            self.unpacked = None

    def fingerprint(self) -> object:
        """Stands for the layout and the bytes of this rank's parameters, also where they have no digest."""
        return fingerprint_of([parameter for module in self.model.modules for parameter in module.parameters()])

    @functools.cached_property
    def readable_names(self) -> list[str]:
        """The tensors that `read_each` has a row for."""
        return [*self.survey.plan.blocks, *(self.survey.ledger.copies if self.survey.ledger else ())]

    @functools.cached_property
    def _columns(self) -> tuple[Array, Array, bytes]:
        """The plan's numbers for those names, which of them a digest needs, and the names as they travel."""
        names, plan, required = self.readable_names, self.survey.plan, self.survey.manifest.required
        return (
            plan.table.indices(plan.blocks),
            np.array([name in required for name in names], np.bool_),
            msgpack.encode(names),
        )

    def read(self) -> Share | None:
        """This rank's share of the digest of what is in serving memory."""
        if not self.readable:
            return None
        (numbers, is_required, _), ledger = self._columns, self.survey.ledger
        shares = self.survey.plan.table.read(numbers[is_required[: len(numbers)]])
        planned = Share._make(shares.sum(axis=0).tolist())
        return ledger.add_to(planned, self.survey.manifest.required, {}) if ledger else planned

    def read_each(self) -> Array:
        """A `Share` for each of `readable_names`. One whose digest is not known counts as changed."""
        unplanned = self.survey.ledger.shares({}).values() if self.survey.ledger else ()
        rest = np.array([share or CHANGED for share in unplanned], np.uint64).reshape(-1, 2)
        return np.concatenate([self.survey.plan.table.read(self._columns[0]), rest])

    def combine(self, ranks: list[Array]) -> TensorDigests:
        """Add up every rank's `read_each`. This also brings the model's own digest up to date."""
        (_, is_required, names), sums = self._columns, functools.reduce(np.add, ranks)
        digests, skews = sums[is_required].T
        is_known = self.readable and len(digests) == len(self.survey.manifest.required) and not skews.any()
        self.contents = replace(self.contents, digest=total([int(digests.sum())]) if is_known else None)
        return TensorDigests(names, sums.tobytes())

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(storage.nbytes() for storage in self.survey.storages)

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
