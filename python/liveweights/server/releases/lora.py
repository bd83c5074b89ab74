"""What 1.0.1 does otherwise for LoRA. It is looked up here, since an `Adapter` serves only the required needs."""

from typing import Any

from liveweights.server import probe


def max_loaded() -> int | None:
    """--max-host-loras, which was --max-loaded-loras."""
    options = probe.find("runtime_context:get_lora")()
    limit: int | None = options.max_host_loras if hasattr(options, "max_host_loras") else options.max_loaded_loras
    return limit


def pop_result(scheduler: Any) -> tuple[Any, Any]:
    """The batch and the result of the oldest step that the overlap loop has not processed."""
    if hasattr(scheduler, "inflight_steps"):
        step = scheduler.inflight_steps.popleft()
        return step.batch, step.result
    batch, result = scheduler.result_queue.popleft()
    return batch, result


def list_as_running(scheduler: Any, requests: list[Any]) -> None:
    """From 1.0.1 a request that joins the running batch also has to move to the list of running requests."""
    if hasattr(scheduler, "running_reqs"):
        move = probe.find("managers.scheduler_components.request_list:move")
        move([each for each in requests if each not in scheduler.running_reqs], scheduler.running_reqs)
