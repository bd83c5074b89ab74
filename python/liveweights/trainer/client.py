"""One server, over HTTP."""

from typing import Any, TypeVar

import httpx
import msgspec

from liveweights.errors import Kind, ServerUnavailable, UpdateRefused, from_status
from liveweights.protocol import Failure

T = TypeVar("T")
_CONNECT_SECONDS = 10.0
# httpx would hold back all but 100 requests, and SGLang closes a connection that has been idle for 5 seconds.
LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=2.0)


def deadlines(seconds: float) -> httpx.Timeout:
    return httpx.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS))


class Server:
    def __init__(
        self, url: str, api_key: str | None = None, timeout: float = 600.0, transport: httpx.BaseTransport | None = None
    ) -> None:
        """`url` may lack its scheme, or end in a slash or in the `/v1` that OpenAI clients take."""
        url = url.strip()
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self.api_key, self.timeout = api_key, timeout
        try:
            self._http = httpx.Client(
                base_url=self.url,
                headers={"Content-Type": "application/json"}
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
