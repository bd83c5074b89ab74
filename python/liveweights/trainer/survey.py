"""Where users import `Replicated` from."""

from liveweights.gather.survey import Replicated

__all__ = ["Replicated"]
