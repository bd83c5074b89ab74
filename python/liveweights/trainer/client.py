"""Calls to servers over HTTP: to one, and to many at once. It imports no torch."""

import functools
import heapq
import logging
import math
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import ALL_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from liveweights.errors import Conflict, Kind, LiveWeightsError, ServerUnavailable, UpdateRefused, from_status
from liveweights.protocol import Event, Failure, OfRole, Receipt, Status
from liveweights.transport.threads import spawn

logger = logging.getLogger(__name__)

T = TypeVar("T")
H = TypeVar("H", bound=Hashable)

STREAM_BROKE = (Kind.SENDER, Kind.GROUP)
"""The kinds of error that a healthy server gives when another one breaks the stream that they share."""
# httpx would hold back all but 100 requests, and SGLang closes a connection that has been idle for 5 seconds.
LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=2.0)
_CONNECT_SECONDS = 10.0
_FAILURES_SHOWN = 4
_BLOCKS_THE_SCHEDULER = ("/release_memory_occupation", "/resume_memory_occupation")


def deadlines(seconds: float) -> httpx.Timeout:
    return httpx.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS))


class Server:
    """Owns the HTTP connections to one server. Any thread may call it."""

    def __init__(
        self, url: str, api_key: str | None = None, timeout: float = 600.0, transport: httpx.BaseTransport | None = None
    ) -> None:
        """`url` may lack its scheme, or end in a slash or in the `/v1` that OpenAI clients take."""
        url = url.strip()
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self.api_key, self.timeout = api_key, timeout
        agent = f"liveweights in process {os.getpid()} on {socket.gethostname()}"  # A history names callers by it.
        try:
            self._http = httpx.Client(
                base_url=self.url,
                headers={"Content-Type": "application/json", "User-Agent": quote(agent, safe=" ")}
                | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
                limits=LIMITS,
                transport=transport,
                # Loading the system's certificates takes longer than a whole update.
                verify=self.url.startswith("https:"),
                # An HTTP_PROXY is for the internet, and would get the key.
                trust_env=self.url.startswith("https:"),
            )
        except (httpx.InvalidURL, ValueError) as error:
            raise UpdateRefused(f"{url!r} is not a server's URL, or the key is not ASCII: {error}") from None

    @property
    def host(self) -> str:
        return self._http.base_url.host

    def call(self, path: str, body: Any, reply: type[T], timeout: float | None = None) -> T:
        timeout = timeout or self.timeout
        try:
            response = self._http.post(path, content=msgspec.json.encode(body), timeout=deadlines(timeout))
        except httpx.TimeoutException:
            raise ServerUnavailable(f"{self.url} did not answer {path} in {timeout:g} seconds.", Kind.TIMEOUT) from None
        except httpx.HTTPError as error:
            raise ServerUnavailable(f"Cannot reach {self.url}: {error}") from None
        if response.status_code in (401, 403):
            raise ServerUnavailable(
                f"{self.url} rejects the key. It wants its --admin-api-key, or else its --api-key.", Kind.KEY
            )
        try:
            if response.is_success:
                return msgspec.json.decode(response.content, type=reply)
            failure = msgspec.json.decode(response.content, type=Failure)
        except msgspec.DecodeError:
            raise ServerUnavailable(
                f"{self.url} answered {path} with {response.status_code} {response.text[:200]!r}. "
                "Is it an SGLang server with liveweights?"
            ) from None
        raise from_status(failure.status_code, failure.message, failure.kind)

    def close(self) -> None:
        self._http.close()


Targets = Mapping[Server, Status]
"""Servers, each with the status that it last gave."""


def attempt(work: Callable[..., T], *arguments: Any) -> T | LiveWeightsError:
    try:
        return work(*arguments)
    except LiveWeightsError as error:
        return error


def on_each(servers: Iterable[Server], work: Callable[[Server], T]) -> dict[Server, T | LiveWeightsError]:
    """Run `work` for all servers at once. The last runs on this thread, so that a lone server needs no other."""
    servers = list(servers)
    others = {server: spawn(attempt, work, server) for server in servers[:-1]}
    last = {server: attempt(work, server) for server in servers[-1:]}
    return {server: call.result() for server, call in others.items()} | last


def poll(servers: Iterable[Server], timeout: float) -> dict[Server, Status | LiveWeightsError]:
    return on_each(servers, lambda server: server.call("/weight_status", {}, Status, timeout))


def frozen(servers: Iterable[Server], timeout: float) -> dict[Server, LiveWeightsError]:
    """The servers whose schedulers do not answer. A status would not show it: the HTTP process gives that alone."""
    answers = on_each(servers, lambda server: server.call("/weight_manifest", OfRole(), msgspec.Raw, timeout))
    return {
        server: ServerUnavailable(f"The scheduler of {server.url} did not answer in {timeout:g} seconds.", Kind.TIMEOUT)
        for server, answer in answers.items()
        if isinstance(answer, LiveWeightsError) and answer.kind == Kind.TIMEOUT
    }


def history_of(quorum: "Quorum") -> list[Event]:
    """Of the servers that answer, in the order of their clocks. One that is down is when a history is wanted most."""
    ask = functools.partial(Server.call, path="/weight_history", body={}, reply=list[Event], timeout=quorum.patience)
    if not (answers := quorum.successes(on_each(quorum.servers, ask))):
        raise quorum.error()
    quorum.warn()
    events = ([msgspec.structs.replace(event, server=server.url) for event in each] for server, each in answers.items())
    return list(heapq.merge(*events, key=lambda event: event.time))


def commonest(values: Iterable[H]) -> H | None:
    """The first one wins a tie."""
    return next((value for value, _ in Counter(values).most_common(1)), None)


def off_version(served: Status | Receipt, note: str = "") -> Conflict:
    """The error for a server that does not serve what the others do."""
    if isinstance(served, Status) and served.unwritten_count:
        return Conflict(str(served.unavailable))
    return Conflict(f'It serves version "{served.version}" with the digest {served.digest}, unlike the rest.{note}')


@dataclass(kw_only=True)
class Quorum:
    """The servers that take part in one call of a publisher, and why some have dropped out of it.

    The call goes on while `needed` of them are left. Only the thread that makes the call changes this.
    """

    servers: list[Server]
    needed: int
    timeout: float
    patience: float
    """How long one server may hold up the others. A lone server has the whole `timeout`."""
    failed: dict[Server, LiveWeightsError] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.servers) < 2:
            self.patience = self.timeout

    @property
    def spare(self) -> int:
        """How many more may fail."""
        return len(self.servers) - len(self.failed) - self.needed

    @property
    def reasons(self) -> dict[str, str]:
        return {server.url: str(error) for server, error in self.failed.items()}

    def statuses(self, servers: Iterable[Server] | None = None) -> dict[Server, Status]:
        """Of these servers, or of all that have not failed."""
        servers = [server for server in self.servers if server not in self.failed] if servers is None else servers
        return self.successes(poll(servers, self.patience))

    def ask(self, servers: Iterable[Server], path: str, body: Any, reply: type[T]) -> dict[Server, T]:
        if path in _BLOCKS_THE_SCHEDULER and len(self.servers) > 1:
            # A healthy scheduler is silent while it saves or restores weights, so it is tested only beforehand.
            self.failed |= (silent := frozen(servers := list(servers), self.patience))
            awake = (server for server in servers if server not in silent)
            return self.successes(on_each(awake, lambda server: server.call(path, body, reply)))
        return self.successes(self.run(servers, lambda server: server.call(path, body, reply)))

    def run(self, servers: Iterable[Server], work: Callable[[Server], T]) -> dict[Server, T | LiveWeightsError]:
        """Like `on_each`, for calls that may be long. A frozen server is given up on, as `wait` says."""
        if len(self.servers) < 2:
            return on_each(servers, work)
        calls = {server: spawn(attempt, work, server) for server in servers}
        given_up = self.wait(calls)
        return {server: given_up.get(server) or call.result() for server, call in calls.items()}

    def wait(
        self, calls: Mapping[Server, Future[Any]], seconds: float = math.inf, until: str = ALL_COMPLETED
    ) -> dict[Server, LiveWeightsError]:
        """Wait for calls that may be long, such as a drain or a pull, and return the servers that were given up on.

        While other servers are held up, a slow one is waited for only if its scheduler answers within `patience`.
        """
        deadline, given_up = time.monotonic() + seconds, dict[Server, LiveWeightsError]()
        while (left := deadline - time.monotonic()) > 0:
            waiting = [call for server, call in calls.items() if server not in given_up]
            done, pending = wait(waiting, min(left, self.patience / 8), until)
            if not pending or (done and until != ALL_COMPLETED):
                break
            slow = {server for server, call in calls.items() if call in pending}
            if set(self.servers).difference(slow, given_up, self.failed):
                given_up |= {s: error for s, error in frozen(slow, self.patience).items() if not calls[s].done()}
        return given_up

    def successes(self, answers: Mapping[Server, T | LiveWeightsError]) -> dict[Server, T]:
        """Move the errors to `failed`, and return the other answers."""
        self.failed.update((s, answer) for s, answer in answers.items() if isinstance(answer, LiveWeightsError))
        return {s: answer for s, answer in answers.items() if not isinstance(answer, LiveWeightsError)}

    def require(self, note: str = "") -> None:
        """Raise if too few servers are left."""
        if self.spare < 0:
            raise self.error(note)

    def warn(self) -> None:
        if self.failed:
            logger.warning("%s", self.error("The rest went on."))

    def error(self, note: str = "") -> LiveWeightsError:
        """One error that names the servers at fault, with the class and kind of the first."""
        if not self.failed:
            return ServerUnavailable(f"This call needs {self.needed} or more servers, and has {len(self.servers)}.")
        causes = {s: error for s, error in self.failed.items() if error.kind not in STREAM_BROKE} or self.failed
        first = next(iter(causes.values()))
        if len(self.servers) == 1:
            return first
        lines = [str(error) if s.url in str(error) else f"{s.url}: {error}" for s, error in causes.items()]
        more = [f"And {len(lines) - _FAILURES_SHOWN} more."] if len(lines) > _FAILURES_SHOWN else []
        head = f"{len(causes)} of {len(self.servers)} servers failed. {note}".strip()
        return type(first)("\n".join([head, *lines[:_FAILURES_SHOWN], *more]), first.kind)

    def receipt(self, receipts: Mapping[Server, Receipt]) -> Receipt:
        """One receipt for what most servers now serve. Its `failed` lists the others."""
        if not (usual := commonest((receipt.version, receipt.digest) for receipt in receipts.values())):
            raise self.error()
        version, digest = usual
        for server, receipt in receipts.items():
            if receipt.version != version or (digest and receipt.digest not in (digest, None)):
                self.failed[server] = off_version(receipt)
        self.warn()
        agreeing = [server for server in receipts if server not in self.failed]
        slowest = max(agreeing, key=lambda server: sum(receipts[server].phases.values()))
        return msgspec.structs.replace(
            receipts[agreeing[0]],
            phases=receipts[slowest].phases,
            slowest=slowest.url,
            staging_seconds=max(receipt.staging_seconds for receipt in receipts.values()),
            pause_seconds=max(receipt.pause_seconds for receipt in receipts.values()),
            failed=self.reasons,
        )
