"""All that differs between SGLang's releases. Nothing outside this folder asks which one is installed.

The rest of server/ is written against the interface in needs.py, which is nearly that of 0.5.23. Where a release
lacks a part of it, an adapter builds that part from what the release has. Each module is named for the newest
release that needs it, or for the first. Importing them imports nothing of SGLang.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from liveweights.server.releases.adapter import Adapter

TESTED = ("0.5.15.post1", "0.5.20", "0.5.21", "0.5.22", "0.5.23", "1.0.1")
"""The releases that `make versions` runs on. Any other gets a warning."""


def adapters() -> "list[Adapter]":
    """The oldest first: each module builds on what the one before it has added."""
    # Imported late, because the CPU platform imports this package from the middle of SGLang's imports.
    from liveweights.server.releases import forks, since_1_0, until_0_5_15, until_0_5_20, until_0_5_23

    modules = until_0_5_15, until_0_5_20, until_0_5_23, since_1_0, forks
    return [adapter for module in modules for adapter in module.ADAPTERS]
