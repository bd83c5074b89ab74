"""What SGLang keeps of the results of earlier weights, apart from prefixes."""

from collections.abc import Callable
from typing import Any

HOOKS: list[tuple[str, Callable[..., Any], Any]] = []
