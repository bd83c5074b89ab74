"""An engine for TorchRL's weight updater, over one server, several or a fleet."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import httpx
import torch
from torchrl.modules.llm.backends.sglang.base import RLSGLangEngine
from torchrl.modules.llm.backends.vllm.base import RLvLLMEngine

from liveweights.adapters.completion import Completion, Prompt
from liveweights.adapters.sampler import Sampler, Servers
from liveweights.errors import UpdateRefused
from liveweights.gather.quantize import Quantizers
from liveweights.protocol import Receipt, Status


class Engine(RLvLLMEngine, RLSGLangEngine):
    """What TorchRL's updater calls in the trainer's process. It owns the count of updates, which is their label.

    Each `update_weights` is one transaction. `options` go to `Publisher.publish`.
    """

    def __init__(self, servers: Servers, api_key: str | None = None, **options: Any) -> None:
        self._servers, self._api_key, self._options = servers, api_key, options
        self._sampler = Sampler(servers, api_key)
        self.publisher = self._sampler.publisher
        self.version = 0
        self.receipt: Receipt | None = None

    def get_tp_size(self) -> int:
        return self.publisher.status().tp_size

    def get_dp_size(self) -> int:
        """The replicas of all servers that answer."""
        return sum(status.dp_size for status in self.publisher.statuses().values() if isinstance(status, Status))

    def get_model_metadata(self) -> dict[str, tuple[torch.dtype, torch.Size]]:
        """Checkpoint names and whole shapes, with the served dtype. A quantized weight is listed as a float one."""
        specs = Quantizers.of(self.publisher.manifest()).plain.specs
        return {name: (spec.dtype, torch.Size(spec.shape)) for name, spec in specs.items()}

    def get_master_address(self) -> str:
        """The first server's, since no caller has a group to join."""
        return httpx.URL(self.publisher.servers[0].url).host

    def get_master_port(self) -> int:
        url = httpx.URL(self.publisher.servers[0].url)
        return url.port or (443 if url.scheme == "https" else 80)

    def init_weight_update_group(self, master_address: str | None = None, master_port: int | None = None) -> None:
        """Only checks the servers. The publisher connects at each update to those that are there by then."""
        self.publisher.manifest()

    def update_weights(self, weights: Iterator[tuple[str, torch.Tensor]]) -> None:
        # A module's TensorDict also holds RoPE's frequencies, which a server derives by itself.
        weights = (pair for pair in weights if not pair[0].endswith("inv_freq"))
        self.receipt = self.publisher.publish(weights, self.version + 1, **self._options)
        self.version += 1

    def update_weights_from_distributed(self, name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        raise UpdateRefused(f"{name}: this engine has no group that you could broadcast on. Call update_weights.")

    def reset_prefix_cache(self) -> None:
        """Every commit has already put old prefixes out of reach."""

    def generate(self, prompts: Sequence[Prompt], **sampling: Any) -> list[Completion]:
        """`n` completions of each prompt, in order. `sampling` holds SGLang's parameters."""
        return self._sampler.generate(prompts, **sampling)

    def close(self) -> None:
        self._sampler.close()

    def __reduce__(self) -> tuple[Any, ...]:
        # TorchRL pickles its updater, and the engine in it, for remote collectors.
        rebuild = functools.partial(type(self), **self._options)
        return rebuild, (self._servers, self._api_key), {"version": self.version}
