"""The states of a transaction, in the front end and on each rank, and the transitions that are legal."""

import enum
from typing import TypeVar


class Framing(enum.StrEnum):
    """What opens and ends a transaction. It never changes."""

    PUBLISH = "publish"
    """A call of /publish_weights, and with `commit: false` a later commit or abort."""
    CALL = "call"
    """A single stock call."""
    BEGIN = "begin"
    """Stock's /begin_weight_update and /end_weight_update."""
    PAUSE = "pause"
    """The first stock bucket under a pause, and /continue_generation."""


class Writing(enum.StrEnum):
    """Where and when a transaction's tensors are written."""

    SHADOW = "shadow"
    """Into the journal or the shadow, while generation goes on. The commit exchanges that with serving memory."""
    LIVE = "live"
    """Into serving memory, as they arrive."""
    DEFERRED = "deferred"
    """Into serving memory at the commit, once all have been checked. For a checkpoint on disk."""
    UNFRAMED = "unframed"
    """Likewise, for a stock bucket that came outside any transaction, and that is only a part of a model."""

    @property
    def holds_generation(self) -> bool:
        """Whether no forward step may run from now until the transaction ends. Otherwise only the commit holds it."""
        return self in (Writing.LIVE, Writing.DEFERRED)


class Phase(enum.StrEnum):
    """What a transaction is waiting for, as the front end sees it. The status shows this."""

    STAGING = "staging"
    """The schedulers are at work on it."""
    OPEN = "open"
    """Waiting for a stock client's next call. The expiry timer runs."""
    VOTED = "voted"
    """Staged and checked, and waiting for a publisher's commit or abort. The expiry timer runs."""
    COMMITTED = "committed"
    FAILED = "failed"
    """Refused, aborted or expired."""


class Staged(enum.StrEnum):
    """What staging has done to one rank's memory so far, and so what an abort has to repair."""

    NOTHING = "nothing"
    IN_SHADOW = "in shadow"
    """The journal or the shadow has been written."""
    TORN = "torn"
    """Serving memory has been written, and may be neither the old weights nor the new."""
    EXCHANGED = "exchanged"
    """The new weights are live. They are exchanged back if another rank's commit fails."""


_NEXT: dict[enum.StrEnum, set[enum.StrEnum]] = {
    # A transaction leaves the shadow, before it has written anything, where the model or the sender cannot use one.
    Writing.SHADOW: {Writing.LIVE, Writing.DEFERRED},
    Phase.STAGING: {Phase.OPEN, Phase.VOTED, Phase.COMMITTED, Phase.FAILED},
    Phase.OPEN: {Phase.STAGING, Phase.FAILED},
    Phase.VOTED: {Phase.STAGING, Phase.FAILED},
    Staged.NOTHING: {Staged.IN_SHADOW, Staged.TORN},
    Staged.IN_SHADOW: {Staged.TORN},
    # An exchange or an unpacking counts as torn for as long as it takes, in case it fails half way.
    Staged.TORN: {Staged.EXCHANGED, Staged.IN_SHADOW, Staged.NOTHING},
    Staged.EXCHANGED: {Staged.TORN},
}

S = TypeVar("S", Writing, Phase, Staged)


def advance(old: S, new: S) -> S:
    """Returns `new`. A transition that is not listed above is a bug of ours."""
    if new is not old and new not in _NEXT.get(old, ()):
        raise RuntimeError(f"A transaction cannot go from {old!r} to {new!r}.")
    return new
