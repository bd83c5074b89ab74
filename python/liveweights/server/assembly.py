"""Builds a scheduler's manager: surveys its models, and decides where the shadow lives and how a commit is made."""

import logging
from dataclasses import replace
from typing import Any

import psutil
import torch
from sglang.srt.platforms import current_platform
from sglang.srt.runtime_context import get_parallel, get_server_args, get_serving
from sglang.srt.utils import MultiprocessingSerializer, dynamic_import
from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions
from torch import UntypedStorage

from liveweights.protocol import Method, Role
from liveweights.server.generation import SchedulerGeneration
from liveweights.server.runners import RunnerModel, SchedulerRunners
from liveweights.server.saver import SchedulerSaver
from liveweights.server.startup import likely_unused, load_format, startup_manifest
from liveweights.settings import Settings
from liveweights.transport.groups import Groups
from liveweights.worker.manager import WeightManager
from liveweights.worker.model import all_storages
from liveweights.worker.rank import Rank
from liveweights.worker.served import Contents, Served, digest_of
from liveweights.worker.shadow import Shadow
from liveweights.worker.sources import Sources
from liveweights.worker.survey import METHODS, Survey, survey
from liveweights.worker.tasks import Tasks

logger = logging.getLogger(__name__)

# A shadow on the device must leave this share of it free, for activations.
_DEVICE_RESERVE = 0.1


def build_manager(scheduler: Any) -> WeightManager:
    settings, parallel = Settings.from_environment(), get_parallel()
    device = next(scheduler.tp_worker.model_runner.model.parameters()).device
    tasks = Tasks(parallel.tp_group.cpu_group, device)
    runners = SchedulerRunners(scheduler, device)
    target, drafts = runners.target, [runner for _, runner in runners.drafts]

    nbytes = sum(storage.nbytes() for storage in all_storages([runner.model for runner in (target, *drafts)]))
    neighbours = parallel.tp_size * parallel.dp_size // parallel.nnodes
    host_has_room = all(tasks.gather(psutil.virtual_memory().available > nbytes * neighbours))
    can_survey = host_has_room and not runners.refusal and _loads_plainly(target, *drafts)

    def serve(role: Role, members: list[Any], shared: set[UntypedStorage]) -> Served:
        model, manifest = RunnerModel(members), startup_manifest(members[0], settings.strict)
        if can_survey and manifest.specs:
            found = survey(model, manifest, tasks.gather, tasks.rank, shared)
        else:
            found = Survey.blind(replace(manifest, optional=likely_unused(manifest, members[0])))
        # A name that the manifest lacks has no place in the plan, so only the loader can take it.
        needed: Method = "plan" if manifest.strict else "loader"
        method = max(found.method, settings.staging, needed, key=METHODS.index)
        contents = Contents(
            version=get_serving().weight_version if role == "target" else None, dummy=load_format(members[0]) == "dummy"
        )
        served = Served(role=role, model=model, survey=found, method=method, contents=contents)
        served.contents = replace(contents, digest=digest_of(tasks.gather(served.read())))
        return served

    # An MTP draft loads from the target's checkpoint. Any other draft has its own, and only its own role reaches it.
    mtp = [] if scheduler.spec_algorithm.is_standalone() else [d for d in drafts if _path(d) == _path(target)]
    served: dict[Role, Served] = {"target": serve("target", [target, *mtp], set())}
    if drafts:
        served["draft"] = serve("draft", drafts, set(all_storages([target.model])))

    on_device = (
        host_has_room if device.type == "cpu" else all(tasks.gather(settings.shadow == "auto" and _fits(nbytes)))
    )
    for each in served.values():
        # The loader works only on its own device.
        if not on_device and each.method == "loader":
            each.method = "in_place"
        logger.info("liveweights stages the %s by %s.", each.role, each.method)
    # CUDA graphs, the memory saver, compiled code and other processes hold addresses.
    swaps = device.type == "cpu" and settings.commit == "auto" and not get_server_args().enable_torch_compile

    return WeightManager(
        rank=Rank(
            served=served,
            shadow=Shadow(device if on_device else torch.device("cpu"), swaps=swaps),
            saver=SchedulerSaver(scheduler, [target, *drafts], device),
            between_steps=tasks.between_steps,
            stash_folder=settings.stash_folder,
        ),
        tasks=tasks,
        sources=_sources(target, device, settings),
        generation=SchedulerGeneration(scheduler),
        runners=runners,
    )


def _loads_plainly(*runners: Any) -> bool:
    """Quantized loaders are not safe to try out, and rebalancing or offloading moves what a plan would record."""
    arguments = get_server_args()
    quantized = any(
        getattr(runner.model, "quant_config", None) or runner.model_config.quantization for runner in runners
    )
    return not (quantized or arguments.enable_eplb or arguments.cpu_offload_gb > 0 or arguments.offload_group_size > 0)


def _fits(nbytes: int) -> bool:
    current_platform.empty_cache()  # of the survey's temporaries
    free, total = current_platform.get_available_memory(torch.accelerator.current_device_index())
    return bool(free - nbytes > total * _DEVICE_RESERVE)


def _path(runner: Any) -> str:
    return str(runner.model_config.model_path)


def _sources(target: Any, device: torch.device, settings: Settings) -> Sources:
    def loads(payload: bytes) -> Any:
        monkey_patch_torch_reductions()
        return MultiprocessingSerializer.deserialize(payload)

    parallel = get_parallel()
    replica = parallel.dp_rank if parallel.dp_size > 1 else 0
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
        replicas=parallel.dp_size,
    )
