"""Typed errors. Each has a `kind`, which lets it cross a process boundary and label a metric."""

import enum
import traceback
from collections.abc import Iterable

ROLLBACK_LOST = "cannot be rolled back: its step changed too much to be kept beside the update that failed."


class Kind(enum.StrEnum):
    """The cause of an error. It equals its text, which is what a reply holds and a newer server may add to."""

    # The tensors do not fit the model.
    NAME = "name"
    SHAPE = "shape"
    DTYPE = "dtype"
    INCOMPLETE = "incomplete"
    TIED = "tied"
    FINITE = "finite"
    CONFIG = "config"
    # What carries them is missing or damaged.
    FILE = "file"
    FORMAT = "format"
    PAYLOAD = "payload"
    STORE = "store"
    DELTA = "delta"
    DIGEST = "digest"
    # The sender died, fell silent or gave up.
    SENDER = "sender"
    GROUP = "group"
    RELAY = "relay"
    RANKS = "ranks"
    # The trainer's model cannot be read.
    TYPE = "type"
    SHARDING = "sharding"
    ADAPTER = "adapter"
    # A comparison found a difference.
    COMPARE = "compare"
    CHECK = "check"
    MODEL = "model"
    # The request is wrong, or asks for more than this server can do.
    REQUEST = "request"
    LIMIT = "limit"
    ROLE = "role"
    TAG = "tag"
    MODE = "mode"
    MEMORY = "memory"
    RESOURCES = "resources"
    UNREADABLE = "unreadable"
    # The server's state does not allow it now.
    BUSY = "busy"
    ASLEEP = "asleep"
    ROLLBACK = "rollback"
    ABORTED = "aborted"
    EXPIRED = "expired"
    BASE = "base"
    STATE = "state"
    # No server, no answer, or a wrong key.
    UNAVAILABLE = "unavailable"
    TIMEOUT = "timeout"
    KEY = "key"
    # A fault of ours.
    INTERNAL = "internal"


class LiveWeightsError(Exception):
    """Base of every error that this package raises on purpose."""

    status_code = 500

    def __init__(self, message: str, kind: str = Kind.INTERNAL) -> None:
        super().__init__(message)
        self.kind = kind


class UpdateRefused(LiveWeightsError):
    """The request was turned down, and what was being served still is."""

    status_code = 400

    def __init__(self, message: str, kind: str = Kind.REQUEST) -> None:
        super().__init__(message, kind)


class Conflict(UpdateRefused):
    """The request is sound, but the server's state does not allow it now."""

    status_code = 409

    def __init__(self, message: str, kind: str = Kind.STATE) -> None:
        super().__init__(message, kind)


class ServerUnavailable(LiveWeightsError):
    """A server cannot be reached, rejects the key, does not answer in time or has no weights to serve."""

    status_code = 503

    def __init__(self, message: str, kind: str = Kind.UNAVAILABLE) -> None:
        super().__init__(message, kind)


def from_status(status_code: int, message: str, kind: str) -> LiveWeightsError:
    """Rebuild an error on the far side of a process boundary."""
    classes = {cls.status_code: cls for cls in (UpdateRefused, Conflict, ServerUnavailable)}
    return classes.get(status_code, LiveWeightsError)(message, kind)


def root_cause(errors: Iterable[LiveWeightsError]) -> LiveWeightsError:
    """Of several ranks' errors. A sender that one rank refuses gives up on the others, which is not the cause."""
    return min(errors, key=lambda error: error.kind == Kind.SENDER)


def annotate(error: Exception, note: str) -> None:
    """Our own errors take it into their message, which is all that other ranks and logs get."""
    if isinstance(error, LiveWeightsError):
        error.args = (f"{error}\n{note}",)
    else:
        error.add_note(note)


def clear_frames(error: BaseException | None) -> None:
    """Drop an error's tracebacks. Until the next collection they would hold a sender's memory and closed sockets."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__, error = None, error.__context__


def some(names: Iterable[str], limit: int = 8) -> str:
    """A list for a message, which stays readable when a whole model is wrong."""
    names = list(names)
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def first_line(error: BaseException) -> str:
    """Of a library's error, whose other lines are advice or a native stack."""
    return str(error).strip().partition("\n")[0]


def encodable(text: str) -> str:
    """Without lone surrogates, which JSON and undecodable arguments bring and which have no UTF-8 form."""
    return text.encode(errors="replace").decode()


def printable(text: str) -> str:
    """Users' text for a terminal or a log, where it must neither break the line nor send an escape sequence."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
