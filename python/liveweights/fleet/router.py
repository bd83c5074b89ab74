"""Generation over a fleet: each share of a batch goes to the least busy server that is recent enough."""

import math
import time
from collections.abc import Sequence
from concurrent import futures
from typing import Any, NamedTuple

import httpx

from liveweights.adapters.completion import Completion, Prompt, decoded, in_shares
from liveweights.errors import Kind, ServerUnavailable, UpdateRefused
from liveweights.fleet.crew import Crew
from liveweights.fleet.member import Instance
from liveweights.trainer.client import LIMITS, deadlines
from liveweights.transport.threads import spawn

# A request that ends every server that it reaches must not end the fleet.
MAX_LOST_SERVERS = 3
_RETRY_SECONDS = 1.0


class _Failure(NamedTuple):
    why: str
    retry_at: float


class Router:
    def __init__(self, crew: Crew, api_key: str | None, timeout: float) -> None:
        self._crew, self._timeout = crew, timeout
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            limits=LIMITS,
            timeout=deadlines(timeout),
            trust_env=False,
        )

    def generate(self, prompts: Sequence[Prompt], max_lag: int | None, options: dict[str, Any]) -> list[Completion]:
        if max_lag is not None and (not isinstance(max_lag, int) or max_lag < 0):
            raise UpdateRefused(f"max_lag: expected None or a whole number, 0 or more, got {max_lag!r}.")
        servers = len(self._crew.serving(max_lag))
        return in_shares(prompts, servers, lambda body: self._ask(body, max_lag), options)

    def close(self) -> None:
        self._http.close()

    def _ask(self, body: dict[str, Any], max_lag: int | None) -> Any:
        """Generation changes nothing, so it can be sent again."""
        deadline = time.monotonic() + self._timeout
        failures: dict[Instance, _Failure] = {}
        lost = 0
        while lost < MAX_LOST_SERVERS:
            instance = self._take(max_lag, failures, deadline)
            try:
                reply = decoded(self._post(instance, body))
            except (httpx.ReadTimeout, httpx.WriteTimeout):
                message = f"{instance.server.url} did not answer in {self._timeout:g} seconds."
                raise ServerUnavailable(message, Kind.TIMEOUT) from None
            except httpx.TransportError as error:
                # Either only the connection has failed, or the server's end will soon be reported.
                why = f"Lost {instance.server.url}: {error!r}."
                failures[instance] = _Failure(why, time.monotonic() + _RETRY_SECONDS)
                # One that was dead before the request came did not die of it.
                lost += not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            except ServerUnavailable as error:
                failures[instance] = _Failure(str(error), math.inf)
            else:
                with self._crew.changed:
                    instance.answered += 1
                return reply
            finally:
                with self._crew.changed:
                    instance.running -= 1
        raise ServerUnavailable(f"{lost} servers died with this request, so it was given up. " + _all(failures))

    def _take(self, max_lag: int | None, failures: dict[Instance, _Failure], deadline: float) -> Instance:
        """Waits while a server is on its way, but not when all are there and have refused, as in their sleep."""
        crew = self._crew
        refused = {instance for instance, failure in failures.items() if failure.retry_at == math.inf}
        with crew.changed:
            while (now := time.monotonic()) < deadline:
                resting = {instance for instance, failure in failures.items() if failure.retry_at > now}
                if usable := [each for each in crew.serving(max_lag) if each not in resting]:
                    instance = min(usable, key=lambda each: (each in failures, each.running, each.asked))
                    instance.running, instance.asked = instance.running + 1, now
                    return instance
                if all(member.failed or member.instance in refused for member in crew.members):
                    break
                crew.changed.wait(_RETRY_SECONDS)
        wanted = "" if max_lag is None else f" within {max_lag} versions of the newest"
        raise ServerUnavailable(f"No server{wanted} can generate. {_all(failures)}{crew.describe()}")

    def _post(self, instance: Instance, body: dict[str, Any]) -> httpx.Response:
        """A node that loses power closes no connection, so Ray's word that it is gone ends the wait too."""
        response: futures.Future[Any] = spawn(lambda: self._http.post(f"{instance.server.url}/generate", json=body))
        futures.wait([response, instance.gone], return_when=futures.FIRST_COMPLETED)
        if not response.done():
            raise httpx.ReadError("The server is gone.")
        answer: httpx.Response = response.result()
        return answer


def _all(failures: dict[Instance, _Failure]) -> str:
    return "".join(f"{failure.why} " for failure in list(failures.values())[:MAX_LOST_SERVERS])
