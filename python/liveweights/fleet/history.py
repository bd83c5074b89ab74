"""What a fleet serves, kept in a form from which a server that starts later can get it."""

from dataclasses import replace

from liveweights.core.hostcopy import HostCopy
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import NamedTensors
from liveweights.protocol import Receipt, Role, Status, StoreSource
from liveweights.store import Store
from liveweights.trainer.adapters import SentAdapters
from liveweights.trainer.catchup import Goal

_CHECKPOINT = Goal(partial=True)
"""No tensors, written over what a server starts on."""


class FleetVersions:
    """Owns the version that the fleet serves in each role, and the one before it. It changes under the update lock.

    As on a server, the previous version lasts until the next update starts to write. The publisher keeps the adapters'.
    """

    def __init__(self, store: str | None, adapters: SentAdapters) -> None:
        self.store, self.adapters = store, adapters
        adapters.keeps_removals = True
        self.current: dict[Role, Goal] = {"target": _CHECKPOINT, "draft": _CHECKPOINT}
        self.previous: dict[Role, Goal] = {}
        if store is not None and (versions := Store(store).versions()):
            label = versions[-1].label
            self.current["target"] = Goal(label=label, stored=StoreSource(url=store, version=label), partial=True)
        for name, newest in (Store(store).adapters() if store is not None else {}).items():
            stored = StoreSource(url=str(store), version=newest.label)
            adapters.current[name] = Goal(adapter=name, label=newest.label, stored=stored)

    def goals(self) -> list[tuple[Role, Goal]]:
        """The current versions, in the order in which a new server gets them."""
        return [*self.current.items(), *(("target", goal) for goal in self.adapters.current.values())]

    def missing_from(self, status: Status) -> list[Goal]:
        """The current versions that a server does not serve."""
        return [goal for role, goal in self.goals() if not is_on(goal, status, role)]

    def learn_checkpoint(self, status: Status) -> None:
        """Until the first update, the fleet's version is whatever its first server started on."""
        if self.current["target"].label is None:
            digest = None if status.models["target"].dummy else status.digest
            self.current["target"] = replace(_CHECKPOINT, label=status.version, digest=digest)

    def copy_in_passing(self, role: Role, manifest: Manifest, tensors: NamedTensors) -> tuple[HostCopy, NamedTensors]:
        """An empty copy, and the same tensors, which fill it as they are read, in the served names and dtypes."""
        in_use = dict(self.current[role].tensors or ())
        # The previous version's memory is overwritten, except what it shares with the current one.
        spare = self.previous.get(role, _CHECKPOINT).tensors or ()
        copy = HostCopy({name: memory for name, memory in spare if memory is not in_use.get(name)})

        def passing() -> NamedTensors:
            self.previous.pop(role, None)
            for name, tensor in tensors:
                for part, values in manifest.split(name, tensor):
                    copy.put(part, values, manifest.specs[part].dtype)
                if manifest.spec(name) is None and name not in manifest.ignored:
                    copy.put(name, tensor)  # For a server that is not strict about names.
                yield name, tensor

        return copy, passing()

    def record_copy(self, receipt: Receipt, copy: HostCopy, partial: bool) -> None:
        base = self.current[receipt.role] if partial else Goal()
        self._record(receipt, replace(base, tensors={**dict(base.tensors or ()), **copy}.items() or None))

    def record_stored(self, receipt: Receipt, store: str) -> None:
        self._record(receipt, Goal(stored=StoreSource(url=store, version=str(receipt.version)), partial=True))

    def record_rollback(self, receipt: Receipt) -> None:
        self._record(receipt, self.previous.get(receipt.role, _CHECKPOINT))

    def _record(self, receipt: Receipt, goal: Goal) -> None:
        self.previous = {receipt.role: self.current[receipt.role]}
        self.current[receipt.role] = replace(goal, label=receipt.version, digest=receipt.digest)


def is_on(goal: Goal, status: Status, role: Role) -> bool:
    if goal.adapter:
        return goal.has_adapter(status)
    if goal.label is None or role not in status.models:  # The fleet has no version for this role.
        return True
    model = status.models[role]
    same_values = None in (goal.digest, model.digest) or goal.digest == model.digest  # Quantized weights have none.
    return model.version == goal.label and same_values and status.weights != "damaged"
