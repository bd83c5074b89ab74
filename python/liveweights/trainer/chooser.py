"""Whether deltas pay on this link and for these changes, going by the time that updates take."""

from collections import deque

_RETRY_AFTER = 32
_FIRST_RUN_PENALTY = 4.0


class Chooser:
    """Owns the times of a publisher's last two deltas and last two whole updates, on the sending thread.

    The faster of each two counts, since the first of a kind also pays for fresh pages and for compiling.
    """

    def __init__(self) -> None:
        self._deltas: deque[float] = deque(maxlen=2)
        self._wholes: deque[float] = deque(maxlen=2)
        self._wholes_in_a_row = 0

    @property
    def wants_delta(self) -> bool:
        if len(self._deltas) < 2 or not self._wholes:
            return True
        # A whole update is costly on a slow link, so a second one is timed only if it might win.
        margin = _FIRST_RUN_PENALTY if len(self._wholes) < 2 else 1.0
        return margin * min(self._deltas) <= min(self._wholes)

    def record(self, as_delta: bool, seconds: float) -> None:
        (self._deltas if as_delta else self._wholes).append(seconds)
        self._wholes_in_a_row = 0 if as_delta else self._wholes_in_a_row + 1
        if self._wholes_in_a_row % _RETRY_AFTER == 0 and not as_delta:
            self._deltas.clear()  # The changes may have become fewer.
