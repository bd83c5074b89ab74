"""Staging for a model that the copy plan cannot write alone. The twin makes the rest, a few modules at a time."""

import functools
from collections import defaultdict
from collections.abc import Sequence, Set

import numpy as np
import torch

from liveweights.core.tensors import Patch, Piece, Spec
from liveweights.errors import Kind, UpdateRefused, some
from liveweights.worker.changes import Changes
from liveweights.worker.layers import find_routes
from liveweights.worker.ledger import Digests
from liveweights.worker.model import span_of
from liveweights.worker.plan import Share
from liveweights.worker.plan_table import Rows
from liveweights.worker.served import Served
from liveweights.worker.shadow import Shadow
from liveweights.worker.staging import BetweenSteps, ByPlan
from liveweights.worker.twin import ModelSlot, TensorGroup, Twin, Value
from liveweights.worker.waiting import Waiting

# What a loader gets between two forward steps, unless one group is larger: about 5 ms of copying on a CPU.
BATCH_BYTES = 16 << 20


class _WithNumbers(Changes):
    """Also exchanges the numbers that a model keeps in attributes, such as the scale of an FP8 KV cache."""

    def __init__(self, shadow: Shadow, storages: Sequence[torch.UntypedStorage], twin: Twin) -> None:
        super().__init__(shadow, storages)
        self.numbers: dict[ModelSlot, float] = {}
        self._twin = twin

    def exchange(self) -> None:
        super().exchange()
        self.numbers = {slot: self._twin.exchange_live_number(slot, new) for slot, new in self.numbers.items()}


class ByTwin(ByPlan):
    """Collects each group's tensors, has the twin load them between two forward steps, and stages what it makes.

    A group's tensors that have a copy plan need not come whole, or at all: they are read back from what is staged.
    """

    def __init__(self, served: Served, shadow: Shadow, between_steps: BetweenSteps) -> None:
        super().__init__(served, shadow, between_steps)
        self.method, self.survey = served.method, served.survey
        self.waiting = Waiting(served.waiting.room, served.waiting.folder)
        self._arrived: dict[TensorGroup, set[str]] = defaultdict(set)
        self._ready: dict[TensorGroup, dict[str, torch.Tensor]] = {}
        self._made: dict[TensorGroup, Digests | None] = {}
        """With the digests of the tensors that have no copy plan. None once something else has written there."""
        self._copied = np.zeros(len(self.plan.specs), np.bool_)
        """By tensor, whether the copy plan has written it since the twin last caught up."""

    @functools.cached_property
    def changes(self) -> Changes:
        return _WithNumbers(self.shadow, self.plan.table.storages, self._twin)

    @property
    def copies_only(self) -> Set[str]:
        return self.survey.copied

    def write(self, pieces: list[Piece]) -> None:
        copied = self.survey.copied
        self._copy_by_plan([piece for piece in pieces if piece.name in copied])
        for piece in pieces:
            if piece.name not in copied and piece.name not in self.survey.elsewhere and self.waiting.add(piece):
                self._arrive(piece.name)

    def patch(self, patches: list[Patch]) -> None:
        for patch in patches:
            if patch.blob and patch.name not in self.plan.blocks:
                message = f"{patch.name}: the server repacks this tensor, so it takes no delta. Send it whole."
                raise UpdateRefused(message, Kind.BASE)
            if patch.blob and (group := self.survey.group_of.get(patch.name)):
                # Whole values that came earlier in this update are the delta's base.
                earlier = self.waiting.take([patch.name]) or self._ready.get(group, {})
                if patch.name in earlier:
                    self._copy_by_plan([Piece.whole(patch.name, earlier.pop(patch.name))])
                    self._arrived[group].discard(patch.name)
        super().patch(patches)

    def write_parameter(self, parameter: torch.Tensor, tensor: torch.Tensor) -> None:
        super().write_parameter(parameter, tensor)
        storage = parameter.untyped_storage()
        self._made |= dict.fromkeys(self.survey.makers.get(storage, ()))
        names = [name for name, _ in self.plan.contents.get(storage, ())]
        self.waiting.take(names)  # Values that came earlier must not be loaded over these.
        self._copied[self.plan.table.indices(names)] = True

    def checksum(self, name: str) -> object:
        return self.waiting.digests.get(name) or super().checksum(name)

    def flush(self) -> None:
        ready, self._ready = self._ready, {}
        if not ready:
            return
        tensors = [
            (name, given[name] if name in given else self._read_back(name))
            for group, given in ready.items()
            for name in group.names
        ]
        outputs: dict[ModelSlot, Value] = {}
        self.between_steps(lambda: outputs.update(self._twin.make(list(ready), tensors)))
        for group, given in ready.items():
            self._stage(group, outputs, given.keys())

    def finish(self) -> Share | None:
        self._catch_up()
        for group, names in list(self._arrived.items()):
            self._finish_group(group, names)
        self._arrived.clear()
        self.flush()
        planned, ledger = super().finish(), self.survey.ledger
        return ledger.add_to(planned, self.survey.manifest.required, self._made) if ledger else planned

    @property
    def _twin(self) -> Twin:
        assert self.survey.twin is not None
        return self.survey.twin

    def _write(self, rows: Rows) -> None:
        super()._write(rows)
        self._copied[self.plan.table.tensor_of[rows.blocks]] = True

    def _arrive(self, name: str) -> None:
        if name not in self.plan.specs:
            self._copy_unlisted(name, self.waiting.take([name])[name])
            return
        group = self.survey.group_of[name]
        if group in self._ready:
            self.flush()
        self._arrived[group].add(name)
        if len(self._arrived[group]) == len(group.names):
            del self._arrived[group]
            self._queue(group)

    def _queue(self, group: TensorGroup) -> None:
        if sum(each.nbytes for each in self._ready) + group.nbytes > BATCH_BYTES:
            self.flush()
        self._ready[group] = self.waiting.take(group.names)
        if 2 * group.nbytes > BATCH_BYTES:  # It is not kept while the next one comes.
            self.flush()

    def _catch_up(self) -> None:
        """Queue the groups that the copy plan has written to, unless they wait for other tensors too."""
        self.flush()
        names, group_of = self.plan.table.names, self.survey.group_of
        written = [names[number] for number in np.flatnonzero(self._copied)]
        self._copied[:] = False
        for name in written:
            if (group := group_of.get(name)) and not group.derives:
                self._arrived[group].add(name)
        for group in dict.fromkeys(group_of[name] for name in written if name in group_of):
            if group.derives:
                self._queue(group)

    def _finish_group(self, group: TensorGroup, arrived: Set[str]) -> None:
        if not arrived:
            return
        missing = [name for name in group.names if name not in arrived and name not in self.plan.blocks]
        if not missing:
            self._queue(group)
            return
        made = self._made.get(group) or {}
        if any(made.get(name, -1) != self.waiting.digests.get(name) for name in arrived):  # It was no mere retry.
            raise UpdateRefused(
                f"{some(sorted(arrived))} cannot be loaded without {some(missing)}: the server packs them together.",
                Kind.INCOMPLETE,
            )

    def _read_back(self, name: str) -> torch.Tensor:
        """The staged tensor, with zeros for what only other ranks hold. This rank's loader does not look there."""
        spec = self.plan.specs[name]
        whole = torch.zeros(spec.nbytes, dtype=torch.uint8, device=self._twin.device)
        for block in self.plan.blocks[name]:
            offset, stride, rows, run = block.region
            staged = self.changes.read(block.span).as_strided((rows, run), (run + block.pad, 1))
            whole.as_strided((rows, run), (stride, 1), offset).copy_(staged)
        return whole.view(spec.dtype).view(spec.shape)

    def _stage(self, group: TensorGroup, outputs: dict[ModelSlot, Value], given: Set[str]) -> None:
        made, staged = {}, set()
        for slot in group.outputs:
            if isinstance(value := outputs[slot], float):
                self._put_number(slot, value)
                continue
            made[slot] = span_of(value)
            if (place := span_of(self._twin.live_tensors([slot])[slot])) not in staged:
                staged.add(place)
                self.put(place, made[slot].view())
        for name in group.names if not group.derives else ():
            if name in self.plan.blocks:
                self._hash_staged(name)
        if (ledger := self.survey.ledger) and group in ledger.names:
            self._made[group] = digests = {name: self.waiting.digests.get(name) for name in given}
            self.put(*ledger.entry(group, list(made.values()), digests))

    def _put_number(self, slot: ModelSlot, number: float) -> None:
        self._enter_writing()
        if isinstance(self.changes, _WithNumbers):
            self.changes.numbers[slot] = number
        else:
            self._twin.exchange_live_number(slot, number)

    def _copy_unlisted(self, name: str, tensor: torch.Tensor) -> None:
        """With LIVEWEIGHTS_STRICT=0, a name that the manifest lacks. The twin shows where the loader would put it."""
        twin, found = self._twin, []
        self.between_steps(lambda: found.append(find_routes(twin, {name: Spec.of(tensor)}, frozenset())))
        (routes,) = found
        if name not in routes.computed and name not in routes.reached:
            return
        places = routes.placed.get(name, [])
        live = twin.live_tensors(placed.slot for placed in places)
        blocks = [placed.within(live[placed.slot]) for placed in places]
        if not blocks or any(block.storage in self.survey.makers for block in blocks):
            message = f"{name} is not in the manifest, and the loader fails on it or does more than copy it."
            raise UpdateRefused(message, Kind.NAME)
        values = tensor.to(routes.dtypes[name]).reshape(-1).view(torch.uint8)
        for block in blocks:
            offset, stride, rows, run = block.region
            self.put(block.span, values[offset:].as_strided((rows, run), (stride, 1)).contiguous())
        for other in {other for block in blocks for other, _ in self.plan.contents.get(block.storage, ())}:
            self._hash_staged(other)
            self._copied[self.plan.table.index[other]] = True
