"""Typed errors. Each has a `kind`, which lets it cross a process boundary and label a metric."""

from collections.abc import Iterable


class LiveWeightsError(Exception):
    """Base of every error that this package raises on purpose."""

    status_code = 500

    def __init__(self, message: str, kind: str = "internal") -> None:
        super().__init__(message)
        self.kind = kind


class UpdateRefused(LiveWeightsError):
    """The request was turned down, and what was being served still is."""

    status_code = 400

    def __init__(self, message: str, kind: str = "request") -> None:
        super().__init__(message, kind)


class Conflict(UpdateRefused):
    """The request is sound, but the server's state does not allow it now."""

    status_code = 409

    def __init__(self, message: str, kind: str = "state") -> None:
        super().__init__(message, kind)


class ServerUnavailable(LiveWeightsError):
    """A server cannot be reached, rejects the key, does not answer in time or has no weights to serve."""

    status_code = 503

    def __init__(self, message: str, kind: str = "unavailable") -> None:
        super().__init__(message, kind)


def from_status(status_code: int, message: str, kind: str) -> LiveWeightsError:
    """Rebuild an error on the far side of a process boundary."""
    classes = {cls.status_code: cls for cls in (UpdateRefused, Conflict, ServerUnavailable)}
    return classes.get(status_code, LiveWeightsError)(message, kind)


def root_cause(errors: Iterable[LiveWeightsError]) -> LiveWeightsError:
    """Of several ranks' errors. A sender that one rank refuses gives up on the others, which is not the cause."""
    return min(errors, key=lambda error: error.kind == "sender")


def some(names: Iterable[str], limit: int = 8) -> str:
    """A list for a message, which stays readable when a whole model is wrong."""
    names = list(names)
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
