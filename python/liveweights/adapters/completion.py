"""A `Completion`, and both ends of SGLang's /generate: the request's body and the reading of its reply."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import msgspec

from liveweights.errors import Kind, LiveWeightsError, ServerUnavailable, UpdateRefused

Prompt = str | Sequence[int]


class Completion(msgspec.Struct, kw_only=True, frozen=True):
    """One sampled continuation of a prompt."""

    text: str
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    """Of each token, after the temperature and before top-k, top-p and min-p."""
    versions: list[str]
    """The label of the weights that made each token."""
    finish_reason: str
    """One of "stop", "length" and "abort"."""
    top_logprobs: list[dict[int, float]] = []
    """The likeliest tokens at each position, if they were asked for."""

    def ranked(self) -> list[dict[int, float]]:
        """At each position the sampled token among the top ones, the likeliest first."""
        tops = self.top_logprobs or [{}] * len(self.token_ids)
        return [
            dict(sorted((top | {token: value}).items(), key=lambda item: -item[1]))
            for token, value, top in zip(self.token_ids, self.logprobs, tops, strict=True)
        ]


def generate_request(
    prompts: Sequence[Prompt],
    *,
    priority: int | None = None,
    top_logprobs: int = 0,
    lora_path: str | None = None,
    **sampling: Any,
) -> dict[str, Any]:
    """The body for a batch of prompts. `sampling` holds SGLang's parameters, such as `n` and `max_new_tokens`."""
    if isinstance(prompts, str) or not len(prompts):
        raise UpdateRefused("prompts: expected a list of one or more prompts.")
    body: dict[str, Any]
    if all(isinstance(prompt, str) for prompt in prompts):
        body = {"text": list(prompts)}
    else:
        try:
            body = {"input_ids": msgspec.convert(prompts, list[list[int]])}
        except msgspec.ValidationError as error:
            raise UpdateRefused(f"prompts: expected all text, or all lists of token ids. {error}.") from None
    return body | {
        "sampling_params": sampling,
        "priority": priority,
        "lora_path": lora_path,
        "return_logprob": True,
        "top_logprobs_num": top_logprobs,
        "return_prompt_token_ids": True,
    }


def completions(reply: Any) -> list[Completion]:
    """From the decoded JSON of a reply to `generate_request`: `n` for each prompt, in the order of the prompts."""
    return [_completion(item) for item in (reply if isinstance(reply, list) else [reply])]


def decoded(response: httpx.Response) -> Any:
    """The JSON of a reply from one of SGLang's own routes, or its error as one of ours."""
    where = response.request.url.copy_with(userinfo=b"")
    if response.status_code in (401, 403):
        raise ServerUnavailable(f"{where} rejects the key. Generation wants the server's --api-key.", Kind.KEY)
    try:
        reply = msgspec.json.decode(response.content)
    except msgspec.DecodeError:
        if response.is_success:
            raise ServerUnavailable(f"{where} did not answer with JSON. Is it an SGLang server?") from None
        reply = response.text[:200]
    if response.is_success:
        return reply
    for key in ("error", "message"):  # SGLang nests its message in several ways.
        if isinstance(reply, Mapping):
            reply = reply.get(key, reply)
    kind = UpdateRefused if response.is_client_error else LiveWeightsError
    raise (ServerUnavailable if response.status_code in (502, 503, 504) else kind)(
        f"{where} answered {response.status_code}: {reply}"
    )


def logprob(value: float | None) -> float:
    """JSON has no infinity, so SGLang sends null for a token that cannot be."""
    return -math.inf if value is None else value


def _completion(item: Mapping[str, Any]) -> Completion:
    meta = item["meta_info"]
    sampled = meta.get("output_token_logprobs", [])
    # A request that was aborted in the queue has neither tokens nor spans.
    spans = meta.get("weight_versions", [])
    return Completion(
        text=item["text"],
        prompt_ids=item.get("prompt_token_ids", []),
        token_ids=[token for _, token, _ in sampled],
        logprobs=[logprob(value) for value, _, _ in sampled],
        versions=[span["version"] for span in spans for _ in range(span["start"], span["end"])][: len(sampled)],
        finish_reason=meta["finish_reason"]["type"],
        top_logprobs=[
            {token: logprob(value) for value, token, _ in top} for top in meta.get("output_top_logprobs") or []
        ],
    )


def in_shares(
    prompts: Sequence[Prompt], count: int, send: Callable[[dict[str, Any]], Any], options: Mapping[str, Any]
) -> list[Completion]:
    """Send the prompts as `count` batches at once, and return their completions in order."""
    generate_request(prompts, **options)  # All are checked before any is sent.
    size = -(-len(prompts) // max(1, count))
    bodies = [generate_request(prompts[at : at + size], **options) for at in range(0, len(prompts), size)]
    with ThreadPoolExecutor(len(bodies), "liveweights-generate") as pool:
        return [completion for reply in pool.map(send, bodies) for completion in completions(reply)]
