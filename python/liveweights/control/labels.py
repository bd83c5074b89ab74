"""Adds the weight version to the replies of the OpenAI, Anthropic and Ollama routes, and to each chunk of a stream.

SGLang writes a chunk from the newest output of its request, and sends it before it takes the next output. So the
version is noted as each output passes, and spliced into the chunk's bytes, which are not parsed again.
"""

import re
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# SGLang's whole replies on these routes hold the version under "metadata", so their chunks do too.
_UNDER_METADATA = ("/v1/chat/completions", "/v1/completions", "/invocations")
# On /v1/responses, "metadata" is the client's own.
_AT_TOP_LEVEL = ("/v1/responses", "/v1/messages", "/api/chat", "/api/generate")

_SCOPE_KEY = "liveweights.labels"
_CHOICE = re.compile(rb'"choices":\[\{"index":(\d+)')


def install(app: Starlette) -> None:
    """Around each route itself: a middleware could be an output ahead of the chunk that it sees."""
    for route in app.router.routes:
        if isinstance(route, Route) and route.path in (*_UNDER_METADATA, *_AT_TOP_LEVEL):
            route.app = _labelled(route.app, under_metadata=route.path in _UNDER_METADATA)


class Labels:
    """Owns the versions that one HTTP request's outputs have had so far. It lives on the front end's event loop."""

    def __init__(self, under_metadata: bool) -> None:
        self._under_metadata = under_metadata
        self._by_choice: dict[int, dict[str, Any]] = {}
        self.newest: dict[str, Any] | None = None

    @staticmethod
    def of(request: Any) -> "Labels | None":
        """None unless this is an HTTP request on one of the labelled routes."""
        labels: Labels | None = getattr(request, "scope", {}).get(_SCOPE_KEY)
        return labels

    def note(self, outputs: dict[str, Any] | list[dict[str, Any]]) -> None:
        """Take what SGLang's `generate_request` has just yielded."""
        for place, output in enumerate(outputs if isinstance(outputs, list) else [outputs]):
            meta = output["meta_info"]
            self.newest = {key: meta[key] for key in ("weight_version", "weight_versions") if key in meta}
            self._by_choice[output.get("index", place)] = self.newest

    def label_chunk(self, chunk: bytes) -> bytes:
        # The chunks that close each choice of a chat come after the last output of them all.
        choice = _CHOICE.search(chunk) if len(self._by_choice) > 1 else None
        label = self._by_choice.get(int(choice[1]), self.newest) if choice else self.newest
        return _with_fields(chunk, {"metadata": label} if self._under_metadata else label) if label else chunk

    def label_reply(self, body: bytes) -> bytes:
        if not self._under_metadata:
            return self.label_chunk(body)
        has_several = len(self._by_choice) > 1
        if not self._by_choice or (not has_several and b'"weight_versions":' in body):
            return body
        # SGLang reports the first choice's versions only, and in some releases without their spans.
        reply = msgspec.json.decode(body)
        reply["metadata"] = (reply.get("metadata") or {}) | self._by_choice.get(0, {})
        for choice in reply["choices"] if has_several else ():
            choice["metadata"] = self._by_choice.get(choice["index"])
        return msgspec.json.encode(reply)


def _with_fields(text: bytes, fields: object) -> bytes:
    """Add fields to the JSON object that the text ends with, if it does."""
    head, brace, tail = text.rpartition(b"}")
    return b"%b,%b%b" % (head, msgspec.json.encode(fields)[1:], tail) if brace and not tail.strip() else text


def _labelled(app: ASGIApp, *, under_metadata: bool) -> ASGIApp:
    async def labelled_app(scope: Scope, receive: Receive, send: Send) -> None:
        labels = scope[_SCOPE_KEY] = Labels(under_metadata)
        start: Message | None = None

        async def send_labelled(message: Message) -> None:
            nonlocal start
            if message["type"] == "http.response.start":
                # A whole reply's headers wait for its new length.
                if message["status"] == 200 and "content-length" in MutableHeaders(scope=message):
                    start = message
                    return
            elif start:
                message["body"] = labels.label_reply(message["body"])
                MutableHeaders(scope=start)["content-length"] = str(len(message["body"]))
                await send(start)
            elif message.get("more_body"):
                message["body"] = labels.label_chunk(bytes(message["body"]))
            await send(message)

        await app(scope, receive, send_labelled)

    return labelled_app
