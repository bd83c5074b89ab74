"""What has happened to a server's weights: each event is kept, counted and logged here."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from liveweights.control.metrics import Metrics
from liveweights.control.transaction import ServerTransaction
from liveweights.errors import Kind, encodable
from liveweights.protocol import MAX_EVENTS, MAX_REASON, Event, EventKind, Receipt, State

logger = logging.getLogger(__name__)


class _Served(NamedTuple):
    label: str | None
    digest: str | None


class History:
    """Owns the last events and the totals since the server started. It runs on the front end's event loop."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self.metrics = Metrics()
        self._first: State | None = None
        """Before the first commit. No event has the label and the digest that the server started with."""

    def add(self, kind: EventKind, owner: str, reason: str = "", **fields: Any) -> None:
        reason = encodable(reason[:MAX_REASON])
        self.events.append(event := Event(kind=kind, time=time.time(), owner=owner, reason=reason, **fields))
        self.metrics.count(event)
        is_odd = event.unchanged or event.label_reused or kind in ("refusal", "abort", "expiry")
        logger.log(logging.WARNING if is_odd else logging.INFO, "liveweights %s", event)

    def committed(self, transaction: ServerTransaction, receipt: Receipt, state: State) -> None:
        """`state` is the one after the commit."""
        self._first = self._first or transaction.before
        label, digest, name = receipt.version, receipt.digest, receipt.adapter
        last = next(served := self._served(receipt, transaction.before))
        # No digest covers an adapter's scale.
        old = transaction.before.adapters.get(name) if name and transaction.before else None
        is_rescaled = name is not None and old is not None and old.scale != state.adapters[name].scale
        unchanged = digest is not None and last.digest == digest and not is_rescaled
        if label is None or digest is None or (unchanged and label == last.label):
            is_reused = False
        else:
            others = {each.label for each in (last, *served) if each.digest not in (None, digest)}
            is_reused = label in others or (is_rescaled and label == last.label)
        self.metrics.committed(receipt)
        self.add(
            "commit",
            transaction.owner,
            **_fields_of(receipt),
            nbytes=receipt.bytes_sent,
            changed=0.0 if unchanged else receipt.changed,
            unchanged=unchanged,
            label_reused=is_reused,
        )

    def rolled_back(self, owner: str, receipt: Receipt) -> None:
        self.add("rollback", owner, **_fields_of(receipt))

    def dropped(self, transaction: ServerTransaction, kind: EventKind) -> None:
        """An abort or an expiry."""
        self.add(
            kind,
            transaction.owner,
            transaction.error,
            version=transaction.commit.version,
            role=transaction.role,
            adapter=transaction.commit.adapter,
            transaction=transaction.id,
            error=Kind.EXPIRED if kind == "expiry" else None,
        )

    def knows(self, transaction: str) -> bool:
        return any(event.transaction == transaction for event in self.events)

    def _served(self, receipt: Receipt, before: State | None) -> Iterator[_Served]:
        """The versions that this model has served, newest first. The first is what the commit has replaced.

        It is lazy because each bucket outside a transaction is a commit, and needs only the first.
        """

        def of(state: State | None) -> _Served:
            model = state and (state.adapters.get(receipt.adapter) if receipt.adapter else state.models[receipt.role])
            return _Served(model.version, model.digest) if model else _Served(None, None)

        # After a sleep without its weights a status has no digest, and a stale trainer would go unnoticed.
        if before is None or before.weights != "unwritten" or receipt.adapter:
            yield of(before)
        for event in reversed(self.events):
            if event.kind in ("commit", "rollback") and (event.role, event.adapter) == (receipt.role, receipt.adapter):
                yield _Served(event.version, event.digest)
        yield of(self._first)


def _fields_of(receipt: Receipt) -> dict[str, Any]:
    names = "version", "digest", "role", "adapter", "transaction", "pause_seconds"
    return {name: getattr(receipt, name) for name in names}
