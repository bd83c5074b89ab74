"""Every version of a model, as keyframes and deltas, in a folder or on object storage."""

from liveweights.store.format import Version
from liveweights.store.store import Store

__all__ = ["Store", "Version"]
