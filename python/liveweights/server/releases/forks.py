"""Adapters for releases that we have not seen, and for the forks of RL frameworks."""

import dis
import inspect
import itertools
from typing import Any

from liveweights.errors import Kind, UpdateRefused
from liveweights.server import probe
from liveweights.server.needs import SCHEDULER, TOKENIZER
from liveweights.server.releases.adapter import ReleaseAdapters, put
from liveweights.worker.manager import WeightManager

ADAPTERS = ReleaseAdapters()

_DISPATCHER = f"{SCHEDULER}.init_request_dispatcher"


@ADAPTERS.add(when=_DISPATCHER)
def refuse_unknown_weight_requests() -> None:
    """The scheduler binds a method of its weight manager to each request, and would not start if ours lacked one."""
    steps = itertools.pairwise(dis.get_instructions(inspect.unwrap(probe.find(_DISPATCHER))))
    for name in {then.argval for first, then in steps if first.argval == "weight_updater"}:
        if isinstance(name, str) and not hasattr(WeightManager, name):
            setattr(WeightManager, name, WeightManager.update_weights_from_disk)  # It logs and ignores the request.
            # The caller would wait for a reply for ever.
            if probe.has(f"{TOKENIZER}.{name}"):
                put(f"{TOKENIZER}.{name}", _refusal(name))


def _refusal(name: str) -> Any:
    async def refuse(*args: Any, **kwargs: Any) -> None:
        raise UpdateRefused(f"liveweights does not support this SGLang's {name}.", Kind.MODE)

    return refuse
