"""What TRL's trainers call on `VLLMClient`, answered by SGLang servers."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from liveweights.adapters.completion import Completion, Prompt, completions, generate_request, logprob
from liveweights.adapters.sampler import Sampler, Servers
from liveweights.core.hostcopy import HostCopy
from liveweights.core.tensors import Spec, dtype_name, parse_dtype
from liveweights.errors import Kind, LiveWeightsError, ServerUnavailable, UpdateRefused, some
from liveweights.gather import Weights
from liveweights.gather.quantize import Quantizers
from liveweights.protocol import Receipt, Status

# vLLM's names for sampling parameters, where SGLang has others.
_PARAMETERS = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
_NO_IMAGES = "Image features are vLLM's own. Only `chat` takes images."


class Client:
    """Stands in for TRL's `VLLMClient` on the trainer's main rank, and owns the tensors that it has not sent yet.

    Updates are labelled "1", "2" and so on. `options` go to `Publisher.publish`.
    """

    def __init__(
        self, base_url: Servers, *, connection_timeout: float = 0.0, api_key: str | None = None, **options: Any
    ) -> None:
        self._sampler = Sampler(base_url, api_key)
        self.publisher = self._sampler.publisher
        self.version = 0
        self.receipt: Receipt | None = None
        self._options = options
        self._buffered = HostCopy()
        self._is_updating = self._is_whole = False
        try:
            self.check_server(connection_timeout)
        except BaseException:
            self._sampler.close()
            raise

    def check_server(self, total_timeout: float = 0.0, retry_interval: float = 2.0) -> None:
        deadline = time.monotonic() + total_timeout
        while True:
            try:
                self.publisher.status()
                return
            except ServerUnavailable as error:
                if error.kind == Kind.KEY or time.monotonic() >= deadline:
                    raise
            time.sleep(min(retry_interval, max(0.0, deadline - time.monotonic())))

    def get_server_info(self) -> dict[str, Any]:
        """The part of vLLM's configuration that TRL reads. With no `lora_config`, it sends adapters merged."""
        specs = Quantizers.of(self.publisher.manifest()).plain.specs.values()
        dtype = dtype_name(max(specs, key=lambda spec: math.prod(spec.shape)).dtype)
        return {
            "model_config": {"dtype": dtype, "logprobs_mode": "processed_logprobs", "return_sampling_mask": False},
            "lora_config": None,
        }

    def get_world_size(self) -> int:
        statuses = self.publisher.statuses().values()
        return sum(status.tp_size * status.dp_size for status in statuses if isinstance(status, Status))

    def init_communicator(self, device: torch.device | str | int = 0) -> None:
        """The publisher connects by itself, at the first update."""

    @contextlib.contextmanager
    def weight_update(self) -> Iterator[None]:
        """All that the block sends is one transaction. If the block raises, none of it is sent."""
        self._flush()
        self._is_updating, self._is_whole = True, False
        try:
            yield
        except BaseException:
            self._buffered = HostCopy()
            raise
        finally:
            self._is_updating = False
        self._flush(partial=not self._is_whole)

    def update_named_param(self, name: str, weights: torch.Tensor) -> None:
        """Keep a copy until `weight_update` ends, or else until the next call that could see it."""
        self._buffered.put(name, weights)

    def update_named_params(
        self, metadata: Sequence[tuple[str, str, Sequence[int]]], named_params: Iterable[tuple[str, torch.Tensor]]
    ) -> None:
        """Stream a whole model. `metadata` may be empty; what it lists is checked before any tensor is read."""
        named_params = iter(named_params)
        try:
            specs = {name: Spec(tuple(shape), parse_dtype(dtype)) for name, dtype, shape in metadata}
            if "rename" not in self._options and "keep" not in self._options:
                Quantizers.of(self.publisher.manifest()).plain.check(specs)
            if self._is_updating:
                self._is_whole = True
                for name, tensor in named_params:
                    self.update_named_param(name, tensor)
            else:
                self._flush()
                self._publish(named_params)
        except LiveWeightsError:
            deque(named_params, maxlen=0)  # Each of its steps may be a collective that the other ranks are in.
            raise

    def update_model_params(self, model: torch.nn.Module) -> None:
        if self._is_updating:
            self.update_named_params([], model.named_parameters())
        else:
            self._flush()
            self._publish(model)

    def reset_prefix_cache(self) -> None:
        """Sends what is buffered. Every commit puts old prefixes out of reach by itself."""
        self._flush()

    def close_communicator(self) -> None:
        self._flush()

    def close(self) -> None:
        try:
            self._flush()
        finally:
            self._sampler.close()

    def generate(
        self,
        prompts: Sequence[Prompt],
        features: Sequence[Any] | None = None,
        n: int = 1,
        *,
        return_sampling_mask: bool = False,
        **options: Any,
    ) -> dict[str, Any]:
        """Takes and returns what `VLLMClient.generate` does, and also returns each token's label as `versions`."""
        if features is not None:
            raise UpdateRefused(_NO_IMAGES)
        if return_sampling_mask:
            raise UpdateRefused("return_sampling_mask: this client does not return the sets that tokens came from.")
        self._flush()
        sampling, top = _sampling(n=n, **options)
        sampling = {_PARAMETERS.get(name, name): value for name, value in sampling.items()}
        return _output(self._sampler.generate(prompts, top_logprobs=top or 0, **sampling), sampling["n"], top)

    def chat(
        self,
        messages: Sequence[list[dict[str, Any]]],
        n: int = 1,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Any] | None = None,
        chat_template: str | None = None,
        max_concurrent_requests: int = 64,
        **options: Any,
    ) -> dict[str, Any]:
        """As `generate`, on conversations. The server applies its chat template."""
        from transformers.utils import get_json_schema
        from trl.generation.vllm_client import to_openai_messages

        self._flush()
        sampling, top = _sampling(n=n, **options)
        body = sampling | {"logprobs": True, "top_logprobs": top, "return_token_ids": True, "return_meta_info": True}
        body |= {"chat_template_kwargs": chat_template_kwargs, "chat_template": chat_template}
        if tools:
            body["tools"] = [get_json_schema(tool) if callable(tool) else tool for tool in tools]
            body["tool_choice"] = "auto"  # With "none", SGLang leaves the tools out of the prompt.

        def send(conversation: list[dict[str, Any]]) -> list[Completion]:
            reply = self._sampler.call("/v1/chat/completions", body | {"messages": to_openai_messages(conversation)})
            return completions([choice | {"text": choice["message"]["content"]} for choice in reply["choices"]])

        with ThreadPoolExecutor(max_concurrent_requests, "liveweights-chat") as pool:
            return _output([each for group in pool.map(send, messages) for each in group], sampling["n"], top)

    def get_sequence_logprobs(
        self,
        sequences: Sequence[Sequence[int]],
        prompt_lengths: Sequence[int],
        top_logprobs: int = 100,
        temperature: float = 1.0,
        chunk_size: int = 0,
        max_concurrent_requests: int = 4,
    ) -> dict[str, Any]:
        """A teacher's logprobs for what follows each prompt."""
        if temperature != 1.0:
            raise UpdateRefused(f"temperature: SGLang scores given tokens at 1.0 only, got {temperature}.")
        if len(sequences) != len(prompt_lengths) or not all(
            0 < length <= len(sequence) for sequence, length in zip(sequences, prompt_lengths, strict=True)
        ):
            raise UpdateRefused("prompt_lengths: expected one for each sequence, from 1 up to its length.")
        self._flush()
        size = chunk_size if chunk_size > 0 else max(1, len(sequences))

        def send(at: int) -> Any:
            body = generate_request(sequences[at : at + size], top_logprobs=top_logprobs, max_new_tokens=0)
            # The first position that SGLang reports has no logprob.
            starts = [length - 1 for length in prompt_lengths[at : at + size]]
            return self._sampler.call("/generate", body | {"logprob_start_len": starts})

        with ThreadPoolExecutor(max_concurrent_requests, "liveweights-score") as pool:
            metas = [item["meta_info"] for reply in pool.map(send, range(0, len(sequences), size)) for item in reply]
        tops = [meta.get("input_top_logprobs", [])[1:] for meta in metas]
        actual = [[[entry] for entry in meta["input_token_logprobs"][1:]] for meta in metas]
        output: dict[str, Any] = {}
        for values, ids, rows in (
            ("logprobs", "logprob_token_ids", tops),
            ("actual_logprobs", "actual_token_ids", actual),
        ):
            output[values] = [[[logprob(entry[0]) for entry in position] for position in row] for row in rows]
            output[ids] = [[[entry[1] for entry in position] for position in row] for row in rows]
        return output

    def image_features(self, images: Sequence[Any], max_concurrent_requests: int = 64) -> list[Any]:
        raise UpdateRefused(_NO_IMAGES)

    def _flush(self, partial: bool = True) -> None:
        if self._buffered and not self._is_updating:
            pairs, self._buffered = list(self._buffered.items()), HostCopy()
            self._publish(pairs, partial=partial)

    def _publish(self, weights: Weights, **options: Any) -> None:
        self.receipt = self.publisher.publish(weights, self.version + 1, **options | self._options)
        self.version += 1


def _sampling(
    *, structured_outputs_regex: str | None = None, generation_kwargs: Mapping[str, Any] | None = None, **given: Any
) -> tuple[dict[str, Any], int | None]:
    """TRL's arguments as sampling parameters, and the number of top logprobs."""
    # TRL's defaults are spelt out, or the chat route would take the model's own.
    sampling: dict[str, Any] = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
    sampling |= {
        "max_tokens": 16,
        "logprobs": 0,
        "regex": structured_outputs_regex,
        **given,
        **(generation_kwargs or {}),
    }
    structured = sampling.pop("structured_outputs", None) or {}
    if others := set(structured) - {"regex"}:
        raise UpdateRefused(f"structured_outputs: only regex is passed on, got {some(sorted(others))}.")
    sampling |= structured
    sampling["top_k"] = sampling["top_k"] or -1
    top = sampling.pop("logprobs")
    return {name: value for name, value in sampling.items() if value is not None}, top


def _output(found: Sequence[Completion], n: int, top: int | None) -> dict[str, Any]:
    if any(completion.finish_reason == "abort" for completion in found):
        raise ServerUnavailable("The server aborted a request, and TRL would train on its fragment.", Kind.ABORTED)
    ranked = [completion.ranked() for completion in found]
    return {
        "prompt_ids": [completion.prompt_ids for completion in found[::n]],
        "completion_ids": [completion.token_ids for completion in found],
        "logprobs": None if top is None else [[list(position.values()) for position in row] for row in ranked],
        "logprob_token_ids": None if top is None else [[list(position) for position in row] for row in ranked],
        "versions": [completion.versions for completion in found],
    }
