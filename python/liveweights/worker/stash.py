"""A copy of some bytes of the model, kept while their memory is away or is used for something else."""

import tempfile
from collections.abc import Iterable

from liveweights.errors import Kind, UpdateRefused
from liveweights.worker.plan import Span


class Stash:
    """Owns a copy of some spans in host memory, and is used on the scheduler's thread.

    Given a folder, spans that are in host memory already go to a nameless file there, or nothing would be freed.
    """

    def __init__(self, spans: Iterable[Span], folder: str | None = None) -> None:
        spans = list(spans)
        self._filed = [span for span in spans if folder is not None and span.storage.device.type == "cpu"]
        try:
            self._file = tempfile.TemporaryFile(dir=folder) if self._filed else None  # noqa: SIM115
            if self._file:
                self._file.writelines(span.view().contiguous().numpy().data for span in self._filed)
                self._file.flush()
        except OSError as error:
            size = sum(span.view().nbytes for span in self._filed)
            message = f"Cannot keep {size} bytes in {folder}: {error.strerror}. Set LIVEWEIGHTS_STASH_FOLDER."
            raise UpdateRefused(message, Kind.MEMORY) from error
        filed = set(self._filed)
        self._copies = [(span, span.view().to("cpu", copy=True)) for span in spans if span not in filed]

    def restore(self) -> None:
        for span, copy in self._copies:
            span.view().copy_(copy)
        if self._file:
            self._file.seek(0)
            for span in self._filed:
                dense = span.view().contiguous()  # The span itself, unless it has padded rows.
                self._file.readinto(dense.numpy().data)
                if span.rows > 1:
                    span.view().copy_(dense)
