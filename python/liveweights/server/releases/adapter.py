"""What an adapter is, and the few ways in which one changes SGLang."""

import functools
import pkgutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from liveweights.server import probe
from liveweights.server.hooks import Hook


@dataclass(frozen=True)
class Adapter:
    """One difference between releases. It is chosen and applied once in each process, before the hooks."""

    apply: Callable[[], None]
    gives: Sequence[str]
    """Needs that it meets. It is chosen where the first is a problem. One without a signature stands for all."""
    uses: Sequence[str]
    """What it needs in turn."""
    when: str | None
    """For something new that SGLang has and the plugin must deal with: it is chosen where this exists."""
    replaces: Sequence[Hook]

    def is_wanted(self, problems: Collection[str]) -> bool:
        if self.when:
            return probe.has(self.when)
        # A name that is there with another signature is replaced only by an adapter that knows that signature.
        given = self.gives[0]
        is_understood = not probe.has(given) or any(_covers(given, need) for need in self.uses)
        return is_understood and any(_covers(given, need) for need in problems)

    def meets(self, need: str) -> bool:
        return any(_covers(given, need) for given in (*self.gives, *(hook.target for hook in self.replaces)))


def _covers(given: str, need: str) -> bool:
    return need == given or need.startswith((f"{given}(", f"{given}."))


class ReleaseAdapters(list[Adapter]):
    """The adapters of one module, in order. `uses` is what all of them need."""

    def __init__(self, *uses: str) -> None:
        self._uses = uses

    def add(
        self, *gives: str, uses: Sequence[str] = (), when: str | None = None, replaces: Sequence[Hook] = ()
    ) -> Callable[[Callable[[], None]], None]:
        return lambda apply: self.append(Adapter(apply, gives, [*self._uses, *uses], when, replaces))


def put(name: str, value: Any) -> None:
    """Set a name, written as a need is, in SGLang."""
    owner, attribute = probe.dotted(name).rsplit(".", 1)
    setattr(pkgutil.resolve_name(owner), attribute, value)


def define(name: str) -> Callable[[Callable[..., Any]], None]:
    return lambda function: put(name, function)


def around(name: str) -> Callable[[Callable[..., Any]], None]:
    """Wrap a function or a method of SGLang. The wrapper gets the original as its first argument."""

    def wrap(wrapper: Callable[..., Any]) -> None:
        original = probe.find(name)
        put(name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    return wrap


def post_route(path: str, request_type: type, handle: Callable[[Any, Any], Any]) -> None:
    """Serve an admin route in SGLang's manner, in place of any that has this path. `handle` gets body and request."""
    from typing import Annotated

    from fastapi import Body, Request
    from sglang.srt.entrypoints.http_server import app
    from sglang.srt.utils.auth import AuthLevel, auth_level

    async def endpoint(obj: Annotated[request_type, Body()], request: Request) -> Any:  # type: ignore[valid-type]
        return await handle(obj, request)

    remove_route(path)
    app.add_api_route(path, auth_level(AuthLevel.ADMIN_OPTIONAL)(endpoint), methods=["POST"], name=path.strip("/"))


def remove_route(path: str) -> None:
    from sglang.srt.entrypoints.http_server import app

    app.router.routes[:] = [route for route in app.router.routes if getattr(route, "path", None) != path]
