"""Atomic, checked weight updates for a running SGLang server."""

import importlib
from typing import TYPE_CHECKING, Any

from liveweights.errors import Conflict, LiveWeightsError, ServerUnavailable, UpdateRefused
from liveweights.protocol import Receipt, Status

if TYPE_CHECKING:
    from liveweights.store import Store
    from liveweights.trainer.publisher import Publisher

__all__ = [
    "Conflict",
    "LiveWeightsError",
    "Publisher",
    "Receipt",
    "ServerUnavailable",
    "Status",
    "Store",
    "UpdateRefused",
]

# These import torch, which commands such as `status` can do without.
_LAZY = {"Publisher": "liveweights.trainer.publisher", "Store": "liveweights.store"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
