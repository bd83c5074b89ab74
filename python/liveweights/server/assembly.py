"""Builds a scheduler's manager from SGLang's model runners and arguments."""

from typing import Any

import torch
from sglang.srt.platforms import current_platform
from sglang.srt.runtime_context import get_parallel, get_server_args, get_serving
from sglang.srt.utils import MultiprocessingSerializer, dynamic_import
from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions

from liveweights.protocol import Role
from liveweights.server.generation import SchedulerGeneration
from liveweights.server.link import replica_count
from liveweights.server.model import RunnerModel
from liveweights.server.runners import SchedulerRunners
from liveweights.server.saver import SchedulerSaver
from liveweights.server.startup import likely_unused, load_format, startup_manifest
from liveweights.settings import Settings
from liveweights.transport.groups import Groups
from liveweights.worker.manager import WeightManager
from liveweights.worker.sources import Sources
from liveweights.worker.startup import LoadedModel, start_rank
from liveweights.worker.tasks import Tasks


def build_manager(scheduler: Any) -> WeightManager:
    settings, parallel = Settings.from_environment(), get_parallel()
    device = next(scheduler.tp_worker.model_runner.model.parameters()).device
    tasks = Tasks(parallel.tp_group.cpu_group, device)
    runners = SchedulerRunners(scheduler, device)
    target, drafts = runners.target, [runner for _, runner in runners.drafts]

    # An MTP draft loads from the target's checkpoint. Any other draft has its own, and only its own role reaches it.
    mtp = [] if scheduler.spec_algorithm.is_standalone() else [d for d in drafts if _path(d) == _path(target)]
    models: dict[Role, LoadedModel] = {"target": _loaded([target, *mtp], get_serving().weight_version, settings)}
    if drafts:
        models["draft"] = _loaded(drafts, None, settings)
    rank = start_rank(
        models,
        settings,
        tasks,
        SchedulerSaver(scheduler, [target, *drafts], device),
        traceable=not runners.refusal and _weights_stay_put(),
        holds_addresses=get_server_args().enable_torch_compile,
        ranks_on_host=parallel.tp_size * replica_count() // parallel.nnodes,
        device_memory=_device_memory,
    )
    sources, generation = _sources(target, device, settings), SchedulerGeneration(scheduler)
    return WeightManager(rank=rank, tasks=tasks, sources=sources, generation=generation, runners=runners)


def _loaded(runners: list[Any], version: str | None, settings: Settings) -> LoadedModel:
    manifest = startup_manifest(runners[0], settings.strict)
    return LoadedModel(
        model=RunnerModel(runners),
        manifest=manifest,
        version=version,
        dummy=load_format(runners[0]) == "dummy",
        likely_unused=likely_unused(manifest, runners[0]),
    )


def _weights_stay_put() -> bool:
    """Rebalancing experts or offloading moves what a plan would record."""
    arguments = get_server_args()
    return not (arguments.enable_eplb or arguments.cpu_offload_gb > 0 or arguments.offload_group_size > 0)


def _device_memory() -> tuple[int, int]:
    current_platform.empty_cache()  # The survey's temporaries would count as used.
    free, total = current_platform.get_available_memory(torch.accelerator.current_device_index())
    return free, total


def _path(runner: Any) -> str:
    return str(runner.model_config.model_path)


def _sources(target: Any, device: torch.device, settings: Settings) -> Sources:
    def loads(payload: bytes) -> Any:
        monkey_patch_torch_reductions()
        return MultiprocessingSerializer.deserialize(payload)

    parallel = get_parallel()
    replica = parallel.dp_rank if replica_count() > 1 else 0
    rank = replica * parallel.tp_size + parallel.tp_rank
    return Sources(
        groups=Groups(settings.timeout),
        loads=loads,
        custom_loaders={path: dynamic_import(path) for path in target.weight_updater.custom_weight_loaders or ()},
        device=device,
        device_key=f"CPU-{rank}" if device.type == "cpu" else f"GPU-{current_platform.get_device_uuid(device.index)}",
        timeout=settings.timeout,
        tp_rank=parallel.tp_rank,
        tp_size=parallel.tp_size,
        replica=replica,
        replicas=replica_count(),
    )
