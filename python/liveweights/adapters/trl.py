"""TRL on SGLang: a client, a weight transfer for `AsyncGRPOTrainer`, and the way to hand both to a trainer."""

import contextlib
import importlib
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any, NoReturn
from unittest import mock

import torch

from liveweights.adapters.sampler import Servers
from liveweights.adapters.trl_client import Client
from liveweights.errors import Conflict, UpdateRefused
from liveweights.protocol import Receipt

__all__ = ["Client", "WeightTransfer", "use_sglang"]

_WAIT_SECONDS = 240.0  # for a server that is still starting, as in TRL


class WeightTransfer:
    """Owns a `Client` with these `options`, on the trainer's main rank. Each `send_weights` is one transaction."""

    def __init__(self, servers: Servers, **options: Any) -> None:
        self._servers, self._options = servers, options
        self._client: Client | None = None
        self.receipt: Receipt | None = None

    def init_weight_transfer(self) -> None:
        self.destroy()
        self._client = Client(self._servers, **self._options)

    def pause(self) -> None:
        """Generation goes on: no request sees part of an update, and a failed one leaves nothing paused."""

    def send_weights(self, iterator: Iterable[tuple[str, torch.Tensor]]) -> None:
        if self._client is None:
            raise Conflict("Call init_weight_transfer before send_weights.")
        self._client.update_named_params([], iterator)
        self.receipt = self._client.receipt

    def resume(self) -> None:
        """Nothing was paused."""

    def destroy(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            client.close()


@contextlib.contextmanager
def use_sglang(servers: Servers | None = None, **options: Any) -> Iterator[None]:
    """A trainer that is built in this block talks to SGLang, for all its life. Import its class first.

    TRL's trainers take no client as an argument and insist on vLLM, so for the length of the block this replaces
    the names that they look up. `servers` stands in for the URL in their config, and `options` are those of `Client`.
    """

    def client(base_url: str, group_port: int = 0, connection_timeout: float = 0.0) -> Client:
        defaults: dict[str, Any] = {"connection_timeout": connection_timeout}
        return Client(servers or base_url, **defaults | options)

    def transfer(vllm_client: Any, **unused: Any) -> WeightTransfer:
        return WeightTransfer(servers or vllm_client.server_url, **{"connection_timeout": _WAIT_SECONDS} | options)

    def replacements(module: ModuleType) -> Iterator[tuple[str, Any]]:
        names = vars(module)
        if "WeightTransferClient" in names:
            yield "WeightTransferClient", transfer
            name = "AsyncVLLMClient" if "AsyncVLLMClient" in names else "VLLMClient"
            yield name, type(name, (names[name],), {"get_server_info": lambda self: {"lora_config": None}})
        elif "VLLMClient" in names:
            yield "VLLMClient", client
            yield "LLM", _no_colocate
        if "is_vllm_available" in names:
            # A check for a least version asks after one of vLLM's own features.
            yield "is_vllm_available", lambda min_version=None: min_version is None

    generation = importlib.import_module("trl.generation.vllm_generation")
    trainers = [
        m for name, m in list(sys.modules.items()) if name.startswith("trl.") and name.endswith(("_trainer", "_worker"))
    ]
    with contextlib.ExitStack() as patches:
        for module in (generation, *trainers):
            for name, value in replacements(module):
                patches.enter_context(mock.patch.object(module, name, value, create=True))
        if module_with_loop := sys.modules.get("trl.trainer.async_grpo_trainer"):
            from liveweights.adapters.trl_rollouts import RolloutLoop

            patches.enter_context(mock.patch.object(module_with_loop.AsyncGRPOTrainer, "loop_cls", RolloutLoop))
        yield


def _no_colocate(**unused: Any) -> NoReturn:
    raise UpdateRefused('Set vllm_mode="server": TRL\'s colocate mode runs vLLM itself.')
