"""What SGLang's overlap loop holds where its own lists of requests do not look."""

from typing import Any


def just_launched(scheduler: Any) -> list[Any]:
    """A step is launched before the last one's result is taken. Its prefills are then neither queued nor running."""
    return [request for batch, _ in getattr(scheduler, "result_queue", ()) for request in batch.reqs]
