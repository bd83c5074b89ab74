"""`Publisher.mismatch`: the trainer's log-probabilities against the servers', for the same tokens."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import torch

from liveweights.core.manifest import is_plain_float
from liveweights.core.tensors import dtype_name
from liveweights.errors import Kind, UpdateRefused, some
from liveweights.gather import JointCall, ModuleTensors, ranks
from liveweights.protocol import OfRole
from liveweights.trainer.client import Quorum, Server
from liveweights.trainer.sender import Sender

MAX_PROMPTS = 256
MAX_NEW_TOKENS = 8192
_ROWS = 256
"""Logits are turned into float32 so many positions at a time."""


class Gap(NamedTuple):
    """One token, and its log-probability on each side."""

    server: str
    prompt: int
    position: int
    token: int
    trainer_logprob: float
    server_logprob: float

    @property
    def size(self) -> float:
        size = abs(self.trainer_logprob - self.server_logprob)
        return math.inf if math.isnan(size) else size


@dataclass(frozen=True, kw_only=True)
class Mismatch:
    """How far trainer and servers disagree, in nats. Print it for a summary."""

    mean: float
    max: float
    worst: Gap
    """The token with the largest gap."""
    tokens: int
    differing: list[str]
    """What `verify` found."""
    ok: bool
    """The weights are equal, and the mean is within the tolerance."""
    explanation: str

    def __str__(self) -> str:
        where = f"position {self.worst.position} of prompt {self.worst.prompt}, on {self.worst.server}"
        gaps = f"Over {self.tokens} tokens the mean gap is {self.mean:.2g} nats, and the largest {self.max:.2g}"
        return f"{gaps} ({where}). {self.explanation}"


class _Logprobs(msgspec.Struct):
    """Each entry is a log-probability, a token and its text."""

    input_token_logprobs: list[tuple[float | None, int, Any]]
    output_token_logprobs: list[tuple[float | None, int, Any]] = []


class _Answer(msgspec.Struct):
    meta_info: _Logprobs


class _Scored(NamedTuple):
    """A server's answer. The first token has no log-probability."""

    server: str
    prompt: int
    tokens: tuple[int, ...]
    logprobs: list[float]


@dataclass
class Scoring:
    """The servers' half, on the rank that talks to them."""

    sender: Sender
    quorum: Quorum
    adapter: str | None
    new_tokens: int

    def score(self, prompts: list[str | list[int]]) -> list[_Scored]:
        def on(server: Server) -> list[_Scored]:
            return [self._score(server, number, prompt) for number, prompt in enumerate(prompts)]

        answers = self.quorum.successes(self.quorum.run(self.quorum.servers, on))
        self.quorum.require()
        self.quorum.warn()
        return [scored for each in answers.values() for scored in each]

    def served_format(self) -> tuple[torch.dtype, bool]:
        """The dtype that the servers compute in, and whether they quantize."""
        manifest, targets = self.sender.manifest(self.quorum, self.quorum.statuses(), OfRole())
        largest = max(filter(is_plain_float, manifest.specs.values()), key=lambda spec: spec.numel, default=None)
        is_quantized = any(status.quantization for status in targets.values())
        return largest.dtype if largest else torch.bfloat16, is_quantized

    def _score(self, server: Server, number: int, prompt: str | list[int]) -> _Scored:
        request = {
            "text" if isinstance(prompt, str) else "input_ids": prompt,
            "sampling_params": {"max_new_tokens": self.new_tokens, "temperature": 1.0, "ignore_eos": True},
            "return_logprob": True,
            "logprob_start_len": 0,
            "lora_path": self.adapter,
        }
        found = server.call("/generate", request, _Answer).meta_info
        entries = [*found.input_token_logprobs, *found.output_token_logprobs[: self.new_tokens]]
        logprobs = [math.nan if logprob is None else logprob for logprob, _, _ in entries[1:]]
        return _Scored(server.url, number, tuple(token for _, token, _ in entries), logprobs)


def measure(
    scoring: Scoring,
    model: torch.nn.Module,
    prompts: Sequence[str | Sequence[int]],
    verify: Callable[[], list[str]],
    tolerance: float,
) -> Mismatch:
    """Every rank of a sharded model runs the same forward passes, on the tokens that rank 0 got."""
    if not isinstance(model, torch.nn.Module):
        raise UpdateRefused(f"Expected a model that maps token ids to logits, got {type(model).__name__}.", Kind.TYPE)
    listed = _checked(prompts, scoring.new_tokens)
    if scoring.adapter:
        _require_active(model, scoring.adapter)
    try:
        differing, refusal = verify(), None
    except UpdateRefused as error:
        if error.kind not in (Kind.CONFIG, Kind.UNREADABLE):
            raise
        differing, refusal = [], error
    call = JointCall(scoring.quorum.timeout, alone=not (ranks.initialized() and ModuleTensors(model).collective))
    scored, (dtype, is_quantized) = call.run_on_rank_0(lambda: (scoring.score(listed), scoring.served_format()))
    with _evaluating(model):
        ours = {tokens: _logprobs(model, tokens) for tokens in dict.fromkeys(each.tokens for each in scored)}
    gaps = [
        Gap(each.server, each.prompt, position, *row)
        for each in scored
        for position, row in enumerate(zip(each.tokens[1:], ours[each.tokens], each.logprobs, strict=True), 1)
    ]
    if not gaps:
        raise UpdateRefused("Nothing was scored: a prompt needs two tokens or more, or give `new_tokens`.")
    mean, worst = statistics.fmean(gap.size for gap in gaps), max(gaps, key=lambda gap: gap.size)
    if refusal:
        explanation = str(refusal)
    elif differing:
        explanation = f"The weights differ, in {some(differing, 3)}. Publish this model first."
    elif mean <= tolerance:
        explanation = f"The {'adapters' if scoring.adapter else 'weights'} are equal, and the gap is small."
    elif scoring.adapter:
        explanation = (
            "The adapters are equal and yet the gap is large. The bases were not compared, so call `verify` on the "
            f"base first. If those are equal too, that points at {_suspects(model, dtype, is_quantized)}"
        )
    else:
        suspects = _suspects(model, dtype, is_quantized)
        explanation = f"The weights are equal and yet the gap is large. That points at {suspects}"
    is_ok = not (refusal or differing) and mean <= tolerance
    return Mismatch(
        mean=mean, max=worst.size, worst=worst, tokens=len(gaps), differing=differing, ok=is_ok, explanation=explanation
    )


def _checked(prompts: Sequence[Any], new_tokens: int) -> list[str | list[int]]:
    if not (isinstance(new_tokens, int) and 0 <= new_tokens <= MAX_NEW_TOKENS):
        raise UpdateRefused(f"new_tokens: expected a whole number up to {MAX_NEW_TOKENS}, got {new_tokens!r}.")
    try:
        rows = (
            prompts if isinstance(prompts, str) else [getattr(row, "tolist", lambda row=row: row)() for row in prompts]
        )
        listed: list[str | list[int]] = msgspec.convert(rows, list[str | list[int]])
    except (TypeError, msgspec.ValidationError) as error:
        raise UpdateRefused(f"prompts: expected a list of texts or of lists of token ids. {error}.") from None
    if not (0 < len(listed) <= MAX_PROMPTS and all(listed)):
        raise UpdateRefused(f"prompts: expected 1 to {MAX_PROMPTS} of them, and none empty. Got {len(listed)}.")
    return listed


def _require_active(model: torch.nn.Module, adapter: str) -> None:
    """`verify` takes the model's adapter of that name, and a forward pass takes the active one."""
    layers: list[Any] = [module for module in model.modules() if adapter in getattr(module, "lora_alpha", ())]
    if any(list(layer.active_adapters) != [adapter] or layer.disable_adapters for layer in layers):
        raise UpdateRefused(f"The model does not run {adapter!r} alone. Call set_adapter() first.", Kind.ADAPTER)


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Without dropout. Afterwards each module is in the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _logprobs(model: torch.nn.Module, tokens: tuple[int, ...]) -> list[float]:
    ids = torch.tensor([tokens], device=next(model.parameters()).device)
    output = model(ids)
    logits = getattr(output, "logits", output)
    if not isinstance(logits, torch.Tensor) or logits.shape[:-1] != ids.shape:
        raise UpdateRefused("model(token_ids) must give logits, or an object with `logits`.", Kind.TYPE)
    pairs = zip(logits[0, :-1].split(_ROWS), ids[0, 1:].to(logits.device).split(_ROWS), strict=True)
    return [each for rows, at in pairs for each in rows.float().log_softmax(-1).gather(1, at[:, None])[:, 0].tolist()]


def _suspects(model: torch.nn.Module, served: torch.dtype, is_quantized: bool) -> str:
    own = next(model.parameters()).dtype
    dtypes = f" (the trainer holds {dtype_name(own)}, and the server {dtype_name(served)})" if own != served else ""
    quantized = " The server is quantized, which opens a gap by itself." if is_quantized else ""
    return (
        f"the config (a field that only one side has, or that the server overrides), the dtype{dtypes}, or the "
        f"kernels (attention, the KV cache's dtype, the routing of experts).{quantized}"
    )
