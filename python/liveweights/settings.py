"""The server's settings: each field is read from the environment variable LIVEWEIGHTS_<FIELD>."""

import os
import tempfile
from typing import Literal

import msgspec

from liveweights.errors import LiveWeightsError
from liveweights.protocol import Method, Seconds


class Settings(msgspec.Struct, frozen=True, kw_only=True, rename=lambda field: f"LIVEWEIGHTS_{field.upper()}"):
    """Each process reads them once, as it starts."""

    staging: Method = "plan"
    """The fastest way that may be used. A model that needs a more general one gets that."""
    commit: Literal["auto", "copy"] = "auto"
    shadow: Literal["auto", "host", "journal"] = "auto"
    strict: bool = True
    timeout: Seconds = 300.0
    """How long a sender may stay silent: in a transaction, in a collective, or forming a group."""
    drain_timeout: Seconds = 600.0
    operation_timeout: Seconds = 3600.0
    stash_folder: str = msgspec.field(default_factory=tempfile.gettempdir)
    follow: str | None = None
    follow_seconds: Seconds = 1.0

    @classmethod
    def from_environment(cls) -> "Settings":
        try:
            return msgspec.convert(dict(os.environ), cls, strict=False)
        except msgspec.ValidationError as error:
            raise LiveWeightsError(f"a setting is wrong: {error}") from error
