"""SGLang's model runners, as `core` and the manager see them."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.model_executor.model_runner_components.weight_updater import _unsupported_derived_weight_cache_error
from sglang.srt.model_loader.loader import DefaultModelLoader, post_load_weights
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_model
from sglang.srt.utils import init_custom_process_group
from sglang.srt.utils.weight_checker import overall_checksum

from liveweights.core.tensors import NamedTensors
from liveweights.errors import UpdateRefused
from liveweights.protocol import Join
from liveweights.server.ops import Check
from liveweights.transport.groups import Group

_ACTIONS = ("checksum", "snapshot", "reset_tensors", "compare")


class RunnerModel:
    """One or more runners that load from the same checkpoint."""

    def __init__(self, runners: Sequence[Any]) -> None:
        self.runners = runners
        self.modules = [runner.model for runner in runners]
        self._device = torch.device(runners[0].device)

    def load(self, tensors: NamedTensors) -> None:
        if len(self.runners) > 1:
            tensors = list(tensors)
        with self._as_at_start_up():
            for module in self.modules:
                module.load_weights(tensors)

    def unpack(self) -> None:
        with self._as_at_start_up():
            for module in self.modules:
                DefaultModelLoader.restore_weights_before_loading(module, self._device)

    def pack(self) -> None:
        with self._as_at_start_up():
            for module in self.modules:
                DefaultModelLoader.postprocess_weights(module, self._device)

    def derive(self) -> None:
        for module in self.modules:
            post_load_weights(module)

    @contextlib.contextmanager
    def _as_at_start_up(self) -> Iterator[None]:
        # SGLang's helper does not put the default dtype back after an exception.
        default = torch.get_default_dtype()
        try:
            with torch.no_grad(), set_default_torch_dtype(self.runners[0].model_config.dtype):
                yield
        finally:
            torch.set_default_dtype(default)


class SchedulerRunners:
    def __init__(self, scheduler: Any, device: torch.device) -> None:
        self.target = scheduler.tp_worker.model_runner
        self.drafts = scheduler.draft_worker.weight_update_runners() if scheduler.draft_worker else []
        self._device = device
        self.refusal: str | None = _unsupported_derived_weight_cache_error(self.target.model)
        if (mode := get_model().weight_cache_mode) != "off":
            self.refusal = f"With --weight-cache-mode {mode}, other engines share these weights. Restart with it off."

    def require_updatable(self) -> None:
        if self.refusal:
            raise UpdateRefused(self.refusal, "mode")

    def form_group(self, join: Join, store: dist.Store, rank: int, timeout: float) -> Group:
        """Through torch's registry of groups, as stock clients form their end."""
        group = init_custom_process_group(
            backend=join.backend,
            store=store,
            world_size=join.world_size,
            rank=rank,
            group_name=join.group,
            timeout=timedelta(seconds=timeout),
        )
        device = self._device if join.backend == "nccl" else torch.device("cpu")
        return Group(name=join.group, backend=group, store=store, device=device, close=lambda: _destroy(group))

    def check(self, op: Check) -> dict[str, Any] | None:
        if op.action not in _ACTIONS:
            raise UpdateRefused(f"Unknown action {op.action!r:.80}; expected one of {', '.join(_ACTIONS)}.")
        runners = [("target", self.target)] * (op.selector != "draft") + self.drafts * (op.selector != "target")
        if not runners:
            raise UpdateRefused("This server has no draft model.", "role")
        if op.action == "compare" and any(runner._weight_checker._snapshot_tensors is None for _, runner in runners):
            raise UpdateRefused("compare needs a snapshot first, and uses it up.")
        with torch.no_grad():
            results = [
                (role, runner.check_weights(op.action, op.allow_quant_error, op.skip, role=role))
                for role, runner in runners
            ]
        if op.action != "checksum":
            return None
        checksums = {
            name if role == "target" else f"{role}.{name}": checksum
            for role, result in results
            for name, checksum in result["checksums"].items()
        }
        return {
            "checksums": checksums,
            "per_gpu_checksum": overall_checksum(checksums),
            "parallelism_info": [result["parallelism_info"] for _, result in results],
        }

    def read_tensor(self, name: str, rows: int) -> list[Any] | None:
        return self.target.weight_exporter.get_weights_by_name(name, rows)  # type: ignore[no-any-return]

    def save_sharded(self, params: dict[str, Any]) -> None:
        """Drafts go to `draft_path`, or else to a folder inside `path` that is named after their role."""
        folders = [(params["path"], self.target)]
        folders += [
            (self._draft_place(params.get("draft_path"), role) or os.path.join(params["path"], role), runner)
            for role, runner in self.drafts
        ]
        for folder, runner in folders:
            os.makedirs(folder, exist_ok=True)
            runner.weight_exporter.save_sharded_model(folder, params.get("pattern"), params.get("max_size"))

    def save_remote(self, params: dict[str, Any]) -> None:
        if self.drafts and not params.get("draft_url"):
            raise UpdateRefused("This server has a draft model, so draft_url is needed too.")
        self.target.weight_exporter.save_remote_model(params["url"])
        for role, runner in self.drafts:
            runner.weight_exporter.save_remote_model(self._draft_place(params["draft_url"], role))

    def _draft_place(self, place: str | None, role: str) -> str | None:
        return f"{place}/{role}" if place and len(self.drafts) > 1 else place


def _destroy(group: dist.ProcessGroup) -> None:
    # Abort first: a collective may still be waiting for a peer.
    group.abort()
    dist.destroy_process_group(group)
