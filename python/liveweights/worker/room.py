"""Where a rank's updates will wait, given the memory that it has to spare."""

import torch

from liveweights.core import table
from liveweights.settings import Settings
from liveweights.worker.shadow import Shadow
from liveweights.worker.tasks import Tasks

# A shadow on the device must leave this share of it free, for activations.
_DEVICE_RESERVE = 0.1


def choose_shadow(settings: Settings, tasks: Tasks, nbytes: int, free: int, total: int, *, swaps: bool) -> Shadow:
    """All ranks call this together, and choose alike.

    `nbytes` is the size of this rank's weights, `free` what it may take of its device, and `total` the device's size.
    """
    device = tasks.device
    reserve = 0 if device.type == "cpu" else total * _DEVICE_RESERVE
    fits = all(tasks.gather(free - nbytes > reserve))
    table.warm_up(device)
    return Shadow(
        device if fits and settings.shadow != "host" else torch.device("cpu"),
        swaps=swaps,
        # Without swaps, exchanging a shadow takes a pass over all weights, and a journal only the words that changed.
        journals=settings.shadow == "journal" or (settings.shadow == "auto" and not (fits and swaps)),
        # There are two at a time, an update's and the rollback's. A quarter holds a change to 6% of bf16 weights.
        journal_room=min(nbytes, free) // 4,
        in_background=tasks.in_background,
    )
