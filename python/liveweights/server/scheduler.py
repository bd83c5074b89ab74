"""The hooks that run on the main thread of each scheduler process. hooks.py says what each is attached to."""

from collections.abc import Callable
from typing import Any

import zmq
from sglang.srt.utils.weight_versions import compute_weight_version_spans

from liveweights import ops
from liveweights.server.assembly import build_manager
from liveweights.server.link import LiveWeightsReqInput, LiveWeightsReqOutput
from liveweights.server.lora import start_adapters
from liveweights.worker.tasks import Tasks

# The longest that an idle scheduler waits for a helper thread. A lone rank also wakes for a request; others cannot.
_IDLE_SECONDS, _ALONE_MILLISECONDS = 0.005, 200


def init_weight_updater(scheduler: Any) -> None:
    manager = scheduler.weight_updater = build_manager(scheduler)
    scheduler.weight_updater.generation.adapters = start_adapters(scheduler, manager.rank, manager.tasks)


def take_requests(_: None, scheduler: Any) -> None:
    def handle(request: LiveWeightsReqInput) -> None:
        def reply(outcome: ops.Outcome) -> None:
            scheduler.send_control_output(LiveWeightsReqOutput(rid=request.rid, outcome=outcome), request)

        scheduler.weight_updater.submit(request.ops, reply)

    scheduler._request_dispatcher += type(scheduler._request_dispatcher)([(LiveWeightsReqInput, handle)])


def between_steps(ingest: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    """Every loop of the scheduler passes here once a step. While the weights must not be used, it stays here."""
    manager = scheduler.weight_updater
    while True:
        requests = ingest(scheduler, *args, **kwargs)
        if manager.tasks.pending:
            is_stopped = manager.writing or manager.unavailable or scheduler._engine_paused
            _tick(manager.tasks, scheduler.ipc_channels, is_idle=is_stopped or scheduler.is_fully_idle())
        is_held = manager.writing or manager.unavailable
        if is_held or scheduler._engine_paused:
            scheduler.maybe_sleep_on_idle()
        if not is_held or scheduler.gracefully_exit:
            return requests
        # The watchdog ends a scheduler that has a batch and runs no step.
        scheduler.cur_batch_for_debug = None


def _tick(tasks: Tasks, channels: Any, *, is_idle: bool) -> None:
    if is_idle and tasks.size == 1:
        wakers = (tasks.news, channels.recv_from_tokenizer, channels.recv_from_rpc)
        zmq.zmq_poll([(waker, zmq.POLLIN) for waker in wakers if waker is not None], _ALONE_MILLISECONDS)
    tasks.tick(_IDLE_SECONDS if is_idle and tasks.size > 1 else 0.0)


def stay_awake_for_helpers(sleep: Callable[[Any], None], scheduler: Any) -> None:
    """SGLang's idle sleep watches only its sockets, and would miss a helper thread that finishes."""
    if not scheduler.weight_updater.tasks.pending:
        sleep(scheduler)


def fence_prefix(scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> None:
    scheduler.weight_updater.generation.fence(req)


def before_step(scheduler: Any, *args: Any, **kwargs: Any) -> None:
    scheduler.weight_updater.generation.before_step()


def relabel_after_old_results(_: None, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    scheduler.weight_updater.generation.results_processed()


def label_stream_chunks(_: None, accumulator: Any, *, req: Any) -> None:
    """Stock labels a chunk in the tokenizer manager, which hears of a commit before or after the tokens around it."""
    if req.stream and accumulator.rids[-1:] == [req.rid] and accumulator.weight_versions[-1] is None:
        accumulator.weight_versions[-1] = compute_weight_version_spans(
            req.weight_version_events, accumulator.current_weight_version, len(req.output_ids)
        )
