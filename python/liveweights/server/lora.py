"""Whether this SGLang's adapters can be swapped, and setting that up in a scheduler before it serves."""

import functools
import uuid
from typing import Any

from liveweights import ops
from liveweights.errors import LiveWeightsError
from liveweights.server import hooks, probe
from liveweights.server.needs import LORA_NEEDS
from liveweights.states import Framing
from liveweights.transport import adapter_folder, disk
from liveweights.worker.lora import Adapters
from liveweights.worker.rank import Rank
from liveweights.worker.served import digest_of
from liveweights.worker.tasks import Tasks


@functools.cache
def problems() -> list[str]:
    """What this SGLang lacks for adapters. With any, its LoRA code is left alone, and the rest of the plugin runs."""
    found = {need: probe.problem(need) for need in LORA_NEEDS} | {h.target: hooks.problem(h) for h in hooks.LORA_HOOKS}
    return [f"{probe.dotted(need)} {problem}" for need, problem in found.items() if problem]


def startup_refs() -> list[Any]:
    """The adapters of --lora-paths."""
    return list(probe.find("runtime_context:get_lora")().lora_paths or ())


def adapter_id(name: str) -> str:
    """SGLang's `lora_id`. The front end and every scheduler work it out alike."""
    given = (ref.lora_id for ref in startup_refs() if ref.lora_name == name)
    return str(next(given, uuid.uuid5(uuid.NAMESPACE_OID, name).hex))


def start_adapters(scheduler: Any, rank: Rank, tasks: Tasks) -> Any:
    """All ranks call this together. Returns the scheduler's `AdapterRequests`, or None if it takes no adapters."""
    base = rank.record("target").survey.manifest
    if not scheduler.enable_lora:
        return None
    if lacking := problems():
        advice = "Use another release of it, publish the model merged, or call SGLang's own LoRA routes."
        rank.adapters = Adapters(f"This SGLang's adapters cannot be swapped: {lacking[0]}. {advice}", base)
        return None
    from liveweights.server.lora_pool import SchedulerPool
    from liveweights.server.lora_requests import AdapterRequests

    pool = SchedulerPool(scheduler.tp_worker.model_runner.lora_manager)
    rank.adapters = Adapters(pool, base, copies=tasks.size if tasks.rank == 0 else 0)
    for ref in startup_refs():
        try:
            _load_again(ref, rank, tasks)
        except LiveWeightsError as error:
            raise LiveWeightsError(f"--lora-paths: the adapter {ref.lora_name!r} is refused. {error}") from None
    rank.adapters.forget_rollbacks()
    return AdapterRequests(scheduler)


def _load_again(ref: Any, rank: Rank, tasks: Tasks) -> None:
    """So an adapter of --lora-paths is checked, scaled and known like any other."""

    def stage() -> Any:
        folder = adapter_folder.describe(ref.lora_path)
        adapter = ops.AdapterUpdate(name=ref.lora_name, config=folder.config, pinned=bool(ref.pinned))
        rank.begin(ops.Begin(id=ref.lora_id, framing=Framing.CALL, adapter=adapter))
        assert rank.transaction
        rank.transaction.stage(disk.receive(folder.weights))
        return rank.transaction.vote()

    digest = digest_of(tasks.now(stage))
    assert rank.transaction
    tasks.now(rank.transaction.commit)
    rank.committed(rank.transaction, None, digest)
