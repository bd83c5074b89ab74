"""Where users import `Replicated` from."""

from liveweights.gather import Replicated

__all__ = ["Replicated"]
