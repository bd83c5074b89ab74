"""Giving a rank's memory away and taking it back, with what no update would bring back kept aside."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from torch import UntypedStorage

from liveweights.protocol import Role
from liveweights.worker.model import all_storages, span_of, storages_of
from liveweights.worker.plan import Span
from liveweights.worker.served import Served
from liveweights.worker.stash import Stash

# Without a plan, nothing says which parameters a checkpoint holds. Those that it may not, such as scales, are small.
_SMALL = 64 << 10


class Saver(Protocol):
    """Frees and maps the memory of a tag, and keeps its addresses."""

    @property
    def frees(self) -> frozenset[str]:
        """The tags for which `pause` does anything."""

    @property
    def backs_up(self) -> bool:
        """Whether the weights come back by themselves."""

    @property
    def always_keeps(self) -> bool:
        """Whether the server was started with a wish for that, which the saver cannot grant itself."""

    def pause(self, tag: str) -> None: ...

    def resume(self, tag: str) -> None: ...


def stash_for_release(served: Mapping[Role, Served], keep_weights: bool, folder: str) -> Stash:
    """Drafts are always kept: most trainers never send them."""
    target = served["target"]
    everything = all_storages([module for each in served.values() for module in each.model.modules])
    everything += storages_of(each.survey.ledger.table for each in served.values() if each.survey.ledger)
    if keep_weights:
        return Stash(map(Span.whole, everything), folder)
    return Stash(_unsent(target, everything), folder)


def _unsent(target: Served, everything: Sequence[UntypedStorage]) -> Iterable[Span]:
    survey = target.survey
    if target.readable:
        required = [group for group in survey.groups if survey.manifest.required.issuperset(group.names)]
        made = {span_of(tensor) for group in required for tensor in survey.outputs_of(group)}
        kept = (storage for storage in everything if Span.whole(storage) not in made)
        return (gap for storage in kept for gap in survey.plan.gaps(storage, but=survey.manifest.optional))
    parameters = set(storages_of(target.model.modules[0].parameters()))
    return (Span.whole(storage) for storage in everything if storage not in parameters or storage.nbytes() <= _SMALL)
