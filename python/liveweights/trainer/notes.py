"""What a publisher tells servers for their history and metrics. No update waits for it, or fails because of it."""

from collections.abc import Iterable
from concurrent.futures import Future, wait
from typing import Any

from liveweights.errors import UpdateRefused, printable
from liveweights.protocol import MAX_LABEL, MAX_REASON, Done, PhasesNote, Receipt, RefusalNote
from liveweights.trainer.client import Server, Targets
from liveweights.transport.threads import spawn

_SECONDS = 2.0


class Notes:
    """Owns the notes that are under way, each on a thread of its own."""

    def __init__(self) -> None:
        self._calls: list[Future[Done]] = []

    def published(self, targets: Targets, receipt: Receipt) -> None:
        servers = [s for s, status in targets.items() if status.has_revision_3 and s.url not in receipt.failed]
        phases: Any = {step: receipt.phases[step] for step in ("gather", "encode", "send")}
        self._send(servers, "/note_weight_phases", PhasesNote(phases))

    def refused(self, servers: Iterable[Server], refusal: UpdateRefused, role: object, **labels: object) -> None:
        """It waits a moment, since the refusal may be about to end this process. A label may be what was refused."""
        fields: Any = {name: printable(str(label))[:MAX_LABEL] for name, label in labels.items() if label}
        reason = printable(str(refusal))[:MAX_REASON]
        note = RefusalNote(kind=refusal.kind, reason=reason, role="draft" if role == "draft" else "target", **fields)
        self._send(servers, "/note_weight_refusal", note)
        self.wait()

    def wait(self) -> None:
        wait(self._calls, _SECONDS)

    def _send(self, servers: Iterable[Server], path: str, note: object) -> None:
        calls = [spawn(server.call, path, note, Done, _SECONDS) for server in servers]
        self._calls = [call for call in self._calls if not call.done()] + calls
