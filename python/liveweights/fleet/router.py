"""Generation over a fleet: each share of a batch goes to the least busy server that is recent enough."""

import math
import time
from collections.abc import Sequence
from concurrent import futures
from typing import Any, NamedTuple

import httpx

from liveweights.adapters.completion import Completion, Prompt, decoded, in_shares
from liveweights.adapters.sampler import LeastBusy, generation_request
from liveweights.errors import Kind, ServerUnavailable, UpdateRefused
from liveweights.fleet.member import SERVING, Member, MemberState
from liveweights.fleet.members import Members
from liveweights.trainer.client import LIMITS
from liveweights.transport.threads import spawn

# A request that kills every server that it reaches must not kill the whole fleet.
MAX_LOST_SERVERS = 3
_RETRY_SECONDS = 1.0


class _Failure(NamedTuple):
    """Why a server did not answer a request, and when it may be asked again."""

    why: str
    retry_at: float


class Router:
    """Owns the connections for `Fleet.generate`, which any thread may call. It waits for servers that restart."""

    def __init__(self, members: Members, timeout: float) -> None:
        self._members, self._timeout, self._picker = members, timeout, LeastBusy()
        self._http = httpx.Client(limits=LIMITS, trust_env=False)

    def generate(self, prompts: Sequence[Prompt], max_lag: int | None, options: dict[str, Any]) -> list[Completion]:
        if max_lag is not None and (not isinstance(max_lag, int) or max_lag < 0):
            raise UpdateRefused(f"max_lag: expected None or a whole number, 0 or more, got {max_lag!r}.")
        return in_shares(prompts, len(self._recent(max_lag)), lambda body: self._ask(body, max_lag), options)

    def close(self) -> None:
        self._http.close()

    def _ask(self, body: dict[str, Any], max_lag: int | None) -> Any:
        """Generation changes nothing, so a request whose server fails is sent to another."""
        deadline, lost = time.monotonic() + self._timeout, 0
        failures: dict[Member, _Failure] = {}
        while lost < MAX_LOST_SERVERS:
            candidates = {member.server: member for member in self._wait_for_servers(max_lag, failures, deadline)}
            with self._picker.pick(candidates) as server:
                member = candidates[server]
                try:
                    reply = decoded(self._post(member, body))
                except (httpx.ReadTimeout, httpx.WriteTimeout):
                    message = f"{server.url} did not answer in {self._timeout:g} seconds."
                    raise ServerUnavailable(message, Kind.TIMEOUT) from None
                except httpx.TransportError as error:
                    # Either only the connection has failed, or the server's end will soon be reported.
                    failures[member] = _Failure(f"Lost {server.url}: {error!r}.", time.monotonic() + _RETRY_SECONDS)
                    # A server that was dead before the request came did not die of it.
                    lost += not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                except ServerUnavailable as error:
                    failures[member] = _Failure(str(error), math.inf)
                else:
                    with self._members.changed:
                        member.requests += 1
                    return reply
        raise ServerUnavailable(f"{lost} servers died with this request, so it was given up. " + _reasons(failures))

    def _recent(self, max_lag: int | None) -> list[Member]:
        serving, step = self._members.that_are(*SERVING), self._members.step
        return [member for member in serving if max_lag is None or (member.lag(step) or 0) <= max_lag]

    def _wait_for_servers(self, max_lag: int | None, failures: dict[Member, _Failure], deadline: float) -> list[Member]:
        """Waits while a server is on its way, but not once all have refused the request, as they do when asleep."""
        members = self._members
        refused = {member for member, failure in failures.items() if failure.retry_at == math.inf}
        with members.changed:
            while (now := time.monotonic()) < deadline:
                if usable := [m for m in self._recent(max_lag) if m not in failures or failures[m].retry_at <= now]:
                    return [member for member in usable if member not in failures] or usable
                if all(slot.member.state is MemberState.FAILED or slot.member in refused for slot in members.slots):
                    break
                members.changed.wait(_RETRY_SECONDS)
        wanted = "" if max_lag is None else f" within {max_lag} versions of the newest"
        raise ServerUnavailable(f"No server{wanted} can generate. {_reasons(failures)}{members.describe()}")

    def _post(self, member: Member, body: dict[str, Any]) -> httpx.Response:
        """A node that loses power closes no connection, so the wait also ends when Ray reports the server gone."""
        request = generation_request(self._http, member.server, "/generate", body)
        response: futures.Future[Any] = spawn(self._http.send, request)
        futures.wait([response, member.ended], return_when=futures.FIRST_COMPLETED)
        if not response.done():
            raise httpx.ReadError("The server is gone.")
        answer: httpx.Response = response.result()
        return answer


def _reasons(failures: dict[Member, _Failure]) -> str:
    return "".join(f"{failure.why} " for failure in list(failures.values())[:MAX_LOST_SERVERS])
