"""Generation requests, spread over whichever servers a publisher has at the moment."""

import asyncio
import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import httpx

from liveweights.adapters.completion import Completion, Prompt, decoded, in_shares
from liveweights.errors import Kind, ServerUnavailable
from liveweights.trainer.client import LIMITS, Server, deadlines
from liveweights.trainer.publisher import Publisher

Servers = str | Sequence[str] | Publisher


class Sampler:
    """Sends each request to the server with the fewest of ours. Any thread may call it, and one event loop.

    It makes a publisher from URLs, and closes only one that it made. `api_key` is for generation, and for such a
    publisher; without it, generation uses the publisher's key.
    """

    def __init__(self, servers: Servers, api_key: str | None = None) -> None:
        self.publisher = servers if isinstance(servers, Publisher) else Publisher(servers, api_key=api_key)
        self._owns_publisher = self.publisher is not servers
        self._api_key = api_key
        self._http = httpx.Client(limits=LIMITS, trust_env=False)
        self._lock = threading.Lock()
        self._running: Counter[str] = Counter()
        self._turn = 0

    @functools.cached_property
    def _async_http(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(limits=LIMITS, trust_env=False)

    def generate(self, prompts: Sequence[Prompt], **options: Any) -> list[Completion]:
        """`n` completions of each prompt, in order. Each server gets a share of the prompts as one batch."""
        return in_shares(prompts, len(self.publisher.servers), functools.partial(self.call, "/generate"), options)

    def call(self, path: str, body: Any = None) -> Any:
        """One of SGLang's own routes, on one server. With no body it is a GET."""
        failures: list[str] = []
        for server in self._candidates():
            with self._attempt(server, failures):
                return decoded(self._http.send(self._request(server, path, body)))
        raise _unavailable(failures)

    async def call_async(self, path: str, body: Any = None) -> Any:
        """Cancelling it closes the connection, at which the server aborts the request."""
        failures: list[str] = []
        for server in self._candidates():
            with self._attempt(server, failures):
                return decoded(await self._async_http.send(self._request(server, path, body)))
        raise _unavailable(failures)

    def close(self) -> None:
        self._http.close()
        if self._owns_publisher:
            self.publisher.close()

    async def close_async(self) -> None:
        await self._async_http.aclose()
        await asyncio.to_thread(self.close)

    def _candidates(self) -> Iterator[Server]:
        """Each server once, counted as busy until its `_attempt` ends. A fleet may change between two of them."""
        tried: set[str] = set()
        while servers := [server for server in self.publisher.servers if server.url not in tried]:
            with self._lock:
                self._turn += 1
                first = self._turn % len(servers)
                server = min(servers[first:] + servers[:first], key=lambda server: self._running[server.url])
                self._running[server.url] += 1
            tried.add(server.url)
            yield server

    @contextlib.contextmanager
    def _attempt(self, server: Server, failures: list[str]) -> Iterator[None]:
        """Notes a failure that another server may not have. Generation changes nothing, so it can be sent again."""
        try:
            yield
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            raise ServerUnavailable(
                f"{server.url} did not answer in {server.timeout:g} seconds.", Kind.TIMEOUT
            ) from None
        except httpx.HTTPError as error:
            failures.append(f"Cannot reach {server.url}: {error!r}")
        except ServerUnavailable as error:
            if error.kind == Kind.KEY:
                raise
            failures.append(str(error))
        finally:
            with self._lock:
                self._running -= Counter([server.url])

    def _request(self, server: Server, path: str, body: Any) -> httpx.Request:
        key = self._api_key or server.api_key
        return self._http.build_request(
            "GET" if body is None else "POST",
            server.url + path,
            json=body,
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=deadlines(server.timeout),
        )


def _unavailable(failures: Sequence[str]) -> ServerUnavailable:
    return ServerUnavailable("\n".join(failures) or "There is no server to generate on.")
