"""A model as it is being served: how it loads, and what is known of its current values."""

from dataclasses import dataclass, field

import torch

from liveweights.core.digest import total
from liveweights.protocol import Method, Role
from liveweights.worker.model import Model
from liveweights.worker.plan import Share
from liveweights.worker.survey import Survey


@dataclass(frozen=True, kw_only=True)
class Contents:
    version: str | None
    digest: str | None = None
    """None after a write that went around the digest, until it is read back."""
    dummy: bool = False
    not_rewritten: frozenset[str] = frozenset()


@dataclass(kw_only=True)
class Served:
    role: Role
    model: Model
    survey: Survey
    method: Method
    """The survey's, unless a setting or a lack of room asks for a more general one."""
    contents: Contents
    unpaired: dict[str, torch.Tensor] = field(default_factory=dict)
    """Tensors that came outside a transaction, and wait for the one that they load together with."""

    @property
    def readable(self) -> bool:
        return bool(self.survey.plan.blocks) and self.survey.manifest.required <= self.survey.plan.blocks.keys()

    def read(self) -> Share | None:
        """This rank's share of the digest of what is in serving memory."""
        return Share.sum(self.survey.plan.read(list(self.survey.manifest.required))) if self.readable else None


def digest_of(shares: list[Share | None]) -> str | None:
    """From every rank's share. There is none where a rank cannot say, or where replicated elements differ."""
    whole = Share.sum(share or Share() for share in shares)
    return None if None in shares or whole.skew else total([whole.digest])
