"""What a stock request says beyond the fields of SGLang's type for it, which drops the rest in silence."""

import contextvars
import logging
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from liveweights.errors import UpdateRefused

logger = logging.getLogger(__name__)

# Fields of forks and of other releases that change what a call does, each with the value that changes nothing.
_MEANINGFUL: dict[str, Any] = {
    "abort": False,
    "abort_all_requests": False,
    "delta": None,
    "expected_base_weight_checksums": None,
    "expected_lora_checksums": None,
    "names": None,
    "pp_rank": 0,
    "selector": "all",
    "sync_base": True,
    "use_staging": False,
    "weight_version": None,
}
_MAX_WARNINGS = 1000
_warned: set[str] = set()


class HttpCall(NamedTuple):
    """The stock request that the current task is answering."""

    client: str
    """Its host and user agent. Stock's requests have nothing better to tell two clients apart."""
    extra: Mapping[str, Any]


http_call: contextvars.ContextVar[HttpCall | None] = contextvars.ContextVar("http_call", default=None)
"""None for a call from `Engine`, or from other code in this process."""


def client() -> str:
    """The owner of what the current call begins."""
    return "a client of the stock routes" + (f" ({call.client})" if (call := http_call.get()) else "")


def caller() -> str:
    """Who makes the current call, for the history."""
    return call.client if (call := http_call.get()) else "the server's own process"


def read(obj: Any, name: str, default: Any, kind: type) -> Any:
    """A field of the request, whether or not SGLang's type has it."""
    if hasattr(obj, name) or not (call := http_call.get()):
        return getattr(obj, name, default)
    if (value := call.extra.get(name)) is not None and not isinstance(value, kind):
        raise UpdateRefused(f"{name}: expected {kind.__name__}, got {value!r:.80}.")
    return default if value is None else value


def check(implemented: Collection[str] = ()) -> None:
    """`check_extra` for the current call, apart from the fields that its route reads by itself."""
    if call := http_call.get():
        check_extra({name: value for name, value in call.extra.items() if name not in implemented})


def check_extra(extra: Mapping[str, Any]) -> None:
    """Refuse a field that would change the call's meaning, and warn once of any other."""
    for name, value in extra.items():
        if name in _MEANINGFUL and value not in (None, _MEANINGFUL[name]):
            raise UpdateRefused(f"{name} would change what this call does, and this route does not implement it.")
        if name not in _MEANINGFUL and name[:80] not in _warned and len(_warned) < _MAX_WARNINGS:
            _warned.add(name[:80])
            logger.warning("A weight request has the unknown field %.80r, which is ignored.", name)
