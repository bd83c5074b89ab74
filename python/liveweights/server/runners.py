"""SGLang's model runners, as `core` and the manager see them."""

import hashlib
import os
from datetime import timedelta
from typing import Any

import huggingface_hub
import torch
import torch.distributed as dist
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from sglang.srt.model_executor.model_runner_components.weight_updater import _unsupported_derived_weight_cache_error
from sglang.srt.model_loader.loader import RemoteModelLoader
from sglang.srt.runtime_context import get_model, get_parallel
from sglang.srt.utils import init_custom_process_group
from torch._C._distributed_c10d import Store

from liveweights.errors import Kind, UpdateRefused
from liveweights.ops import Check
from liveweights.protocol import Join
from liveweights.server.startup import load_format
from liveweights.transport.groups import Group

_ACTIONS = ("checksum", "snapshot", "reset_tensors", "compare", "raw_checksum")


class SchedulerRunners:
    """Holds a scheduler's target and draft runners, for the manager's checks, saves and process groups.

    It runs on the scheduler's main thread, except that a group is formed on a helper thread.
    """

    def __init__(self, scheduler: Any, device: torch.device) -> None:
        self.target = scheduler.tp_worker.model_runner
        self.drafts = scheduler.draft_worker.weight_update_runners() if scheduler.draft_worker else []
        self._device = device
        runners = [self.target, *(runner for _, runner in self.drafts)]
        self._started_from: dict[int, str] = {id(runner): runner.model_config.model_path for runner in runners}
        for runner in runners:
            if load_format(runner) == "dummy":
                _zero_padding(runner.model)
        self.refusal: str | None = _unsupported_derived_weight_cache_error(self.target.model)
        if (mode := get_model().weight_cache_mode) != "off":
            self.refusal = f"With --weight-cache-mode {mode}, other engines share these weights. Restart with it off."

    def require_updatable(self) -> None:
        if self.refusal:
            raise UpdateRefused(self.refusal, Kind.MODE)

    def form_group(self, join: Join, store: Store, rank: int, timeout: float) -> Group:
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
        return Group(name=join.group, backend=group, store=store, device=device, release=_destroy)

    def check(self, op: Check) -> dict[str, Any] | None:
        if op.action not in _ACTIONS:
            raise UpdateRefused(f"Unknown action {op.action!r:.80}; expected one of {', '.join(_ACTIONS)}.")
        if op.names is not None and op.action != "raw_checksum":
            raise UpdateRefused(f"names goes only with the action 'raw_checksum', not with {op.action!r}.")
        runners = [("target", self.target)] * (op.selector != "draft") + self.drafts * (op.selector != "target")
        if op.action == "compare" and any(runner._weight_checker._snapshot_tensors is None for _, runner in runners):
            raise UpdateRefused("compare needs a snapshot first, and uses it up.")
        results = [(role, _check(runner, role, op)) for role, runner in runners]
        if op.action == "reset_tensors":
            for _, runner in runners:
                _zero_padding(runner.model)
        if not op.action.endswith("checksum"):
            return None
        checksums = {
            name if role == "target" else f"{role}.{name}": checksum
            for role, result in results
            for name, checksum in result["checksums"].items()
        }
        listed = "".join(name + checksums[name] for name in sorted(checksums))
        return {
            "checksums": checksums,
            "per_gpu_checksum": hashlib.sha256(listed.encode()).hexdigest(),
            "parallelism_info": [result["parallelism_info"] for _, result in results],
        }

    def read_tensor(self, name: str, rows: int) -> list[Any] | None:
        return self.target.weight_exporter.get_weights_by_name(name, rows)  # type: ignore[no-any-return]

    def save_sharded(self, params: dict[str, Any]) -> None:
        """Drafts go to `draft_path`, or else to a folder inside `path` that is named after their role."""
        path, pattern, max_size = _required(params, "path"), params.get("pattern"), params.get("max_size")
        for field, varies in {"{rank": get_parallel().tp_size > 1, "{part": max_size is not None}.items():
            if pattern is not None and varies and field not in pattern:
                raise UpdateRefused(f"pattern needs {field}}}, or the files would overwrite each other.")
        folders = [(path, self.target)]
        folders += [
            (self._draft_place(params.get("draft_path"), role) or os.path.join(path, role), runner)
            for role, runner in self.drafts
        ]
        _require_apart([os.path.realpath(folder) for folder, _ in folders], "draft_path")
        for folder, runner in folders:
            os.makedirs(folder, exist_ok=True)
            runner.weight_exporter.save_sharded_model(folder, pattern, max_size)

    def save_remote(self, params: dict[str, Any]) -> None:
        urls: list[tuple[Any, Any]] = [(_required(params, "url"), self.target)]
        urls += [(self._draft_place(_required(params, "draft_url"), role), runner) for role, runner in self.drafts]
        _require_apart([url for url, _ in urls], "draft_url")
        for url, runner in urls:
            runner.weight_exporter._check_weight_export_supported()
            RemoteModelLoader.save_model(runner.model, self._files_of(runner), url)

    def _files_of(self, runner: Any) -> str:
        """The start-up folder. That of a later update may be deleted by now, or hold no configuration."""
        path = self._started_from[id(runner)]
        if os.path.isdir(path):
            return path
        return huggingface_hub.snapshot_download(
            path,
            revision=runner.model_config.revision,
            cache_dir=runner.load_config.download_dir,
            allow_patterns=["*.json", "*.py"],
        )

    def _draft_place(self, place: str | None, role: str) -> str | None:
        return f"{place}/{role}" if place and len(self.drafts) > 1 else place


def _check(runner: Any, role: str, op: Check) -> Any:
    try:
        with torch.no_grad():
            return runner.check_weights(
                op.action, op.allow_quant_error, skip_tensor_list=op.skip, names=op.names, role=role
            )
    except Exception as error:  # SGLang reports a difference as a bare Exception.
        if op.names and isinstance(error, ValueError):
            raise UpdateRefused(str(error), Kind.NAME) from error
        if type(error) is not Exception:
            raise
        raise UpdateRefused(f"The {role} differs from its snapshot: {error}", Kind.COMPARE) from error


def _zero_padding(model: torch.nn.Module) -> None:
    """Checksums see the rows past the vocabulary. The loader zeroes them, and a copy plan leaves them random."""
    for module in model.modules():
        if isinstance(module, VocabParallelEmbedding) and hasattr(module, "weight"):
            module.weight.data[module.shard_indices.num_org_elements : module.num_embeddings_per_partition] = 0


def _required(params: dict[str, Any], name: str) -> str:
    if not isinstance(value := params.get(name), str) or not value:
        raise UpdateRefused(f"This save needs {name}, as text; got {value!r:.80}.")
    return value


def _require_apart(places: list[str], field: str) -> None:
    if len(set(places)) < len(places):
        raise UpdateRefused(f"{field} is where the target goes, and the draft would overwrite it.")


def _destroy(group: dist.ProcessGroup) -> None:
    # Abort first: a collective may still be waiting for a peer.
    group.abort()
    dist.destroy_process_group(group)
