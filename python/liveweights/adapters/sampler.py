"""Generation requests, spread over whichever servers a publisher has at the moment."""

import asyncio
import contextlib
import functools
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import httpx

from liveweights.adapters.completion import Completion, Prompt, decoded, in_shares
from liveweights.errors import Kind, ServerUnavailable
from liveweights.trainer.client import LIMITS, Server, deadlines
from liveweights.trainer.publisher import Publisher

Servers = str | Sequence[str] | Publisher


class LeastBusy:
    """Counts one client's running requests on each server, to pick the server for the next. Any thread may call it."""

    def __init__(self) -> None:
        self.running: Counter[str] = Counter()
        self._last_picked: weakref.WeakKeyDictionary[Server, int] = weakref.WeakKeyDictionary()
        self._picks, self._lock = itertools.count(1), threading.Lock()

    @contextlib.contextmanager
    def pick(self, servers: Iterable[Server]) -> Iterator[Server]:
        """The server with the fewest requests, or of several the one that waited longest. The block counts as one."""
        with self._lock:
            server = min(servers, key=lambda each: (self.running[each.url], self._last_picked.get(each, 0)))
            self.running[server.url] += 1
            self._last_picked[server] = next(self._picks)
        try:
            yield server
        finally:
            with self._lock:
                self.running -= Counter([server.url])


class Sampler:
    """Owns the connections for generation on a publisher's servers. Any thread may call it, and one event loop.

    It makes a publisher from URLs, and closes only one that it made. `api_key` is for generation, and for such a
    publisher; without it, generation uses the publisher's key.
    """

    def __init__(self, servers: Servers, api_key: str | None = None) -> None:
        self.publisher = servers if isinstance(servers, Publisher) else Publisher(servers, api_key=api_key)
        self._owns_publisher = self.publisher is not servers
        self._api_key = api_key
        self._http = httpx.Client(limits=LIMITS, trust_env=False)
        self._picker = LeastBusy()

    @functools.cached_property
    def _async_http(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(limits=LIMITS, trust_env=False)

    def generate(self, prompts: Sequence[Prompt], **options: Any) -> list[Completion]:
        """`n` completions of each prompt, in order. Each server gets a share of the prompts as one batch."""
        return in_shares(prompts, len(self.publisher.servers), functools.partial(self.call, "/generate"), options)

    def call(self, path: str, body: Any = None) -> Any:
        """One of SGLang's own routes, on one server. With no body it is a GET."""
        failures: dict[str, str] = {}
        while True:
            with self._attempt(failures) as server:
                return decoded(self._http.send(generation_request(self._http, server, path, body, self._api_key)))

    async def call_async(self, path: str, body: Any = None) -> Any:
        """Cancelling it closes the connection, at which the server aborts the request."""
        failures: dict[str, str] = {}
        while True:
            with self._attempt(failures) as server:
                request = generation_request(self._http, server, path, body, self._api_key)
                return decoded(await self._async_http.send(request))

    def close(self) -> None:
        self._http.close()
        if self._owns_publisher:
            self.publisher.close()

    async def close_async(self) -> None:
        await self._async_http.aclose()
        await asyncio.to_thread(self.close)

    @contextlib.contextmanager
    def _attempt(self, failures: dict[str, str]) -> Iterator[Server]:
        """Pick a server that has not failed yet. A failure that another server may not have is recorded, not raised."""
        if not (servers := [server for server in self.publisher.servers if server.url not in failures]):
            raise ServerUnavailable("\n".join(failures.values()) or "There is no server to generate on.")
        with self._picker.pick(servers) as server:
            try:
                yield server
            except (httpx.ReadTimeout, httpx.WriteTimeout):
                message = f"{server.url} did not answer in {server.timeout:g} seconds."
                raise ServerUnavailable(message, Kind.TIMEOUT) from None
            except httpx.HTTPError as error:
                failures[server.url] = f"Cannot reach {server.url}: {error!r}"
            except ServerUnavailable as error:
                if error.kind == Kind.KEY:
                    raise
                failures[server.url] = str(error)


def generation_request(
    http: httpx.Client, server: Server, path: str, body: Any, api_key: str | None = None
) -> httpx.Request:
    key = api_key or server.api_key
    headers = {"Authorization": f"Bearer {key}"} if key else None
    method = "GET" if body is None else "POST"
    return http.build_request(method, server.url + path, json=body, headers=headers, timeout=deadlines(server.timeout))
