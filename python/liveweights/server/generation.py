"""What a change of weights means for the scheduler's requests: their KV, their prefixes and their version spans."""

import functools
from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.managers.io_struct import AbortReq, ContinueGenerationReqInput, PauseGenerationReqInput
from sglang.srt.managers.schedule_batch import FINISH_ABORT, retract_all
from sglang.srt.platforms import current_platform

from liveweights.ops import Commit
from liveweights.protocol import Role
from liveweights.server.caches import ModelCaches
from liveweights.server.lora import adapter_id
from liveweights.server.overlap import just_launched

if TYPE_CHECKING:
    from liveweights.server.lora_requests import AdapterRequests


class SchedulerGeneration:
    """Applies a commit to SGLang's requests and caches. Each scheduler has one, used on its thread between steps.

    It owns the epoch, a random id of the last commit. The epoch is part of every request's key in the prefix cache, so
    no request finds what other weights computed. A version label would not do, since labels can repeat.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._epoch: str | None = None
        self.adapters: AdapterRequests | None = None
        """Set at start-up, on a server that takes LoRA adapters."""
        self._labels: list[Callable[[], None]] = []
        """Changes of label that wait for the last result of the old weights."""
        self._half_prefilled: Any = None
        """The request that the last commit met between two chunks of its prompt."""
        self._restarting: Any = None
        """The same once it is out of the schedule, while its last chunk's result is pending."""
        self._caches = ModelCaches([scheduler.tp_worker.model_runner.model])

    def settle(self, retract: bool, adapter: str | None = None) -> None:
        """Wait for the device. With `retract`, first send the running requests back to the queue without their KV."""
        scheduler = self._scheduler
        if retract and adapter is not None and self.adapters:
            retract = not self.adapters.retract(adapter)
        if retract and not scheduler.is_fully_idle():
            was_paused = scheduler._engine_paused
            scheduler.pause_generation(PauseGenerationReqInput(mode="retract"))
            if not was_paused:
                scheduler.continue_generation(ContinueGenerationReqInput(torch_empty_cache=False))
        # With overlap, the last forward step may still be reading the weights.
        current_platform.synchronize()

    def switched(self, role: Role, commit: Commit) -> None:
        """The weights have just changed, by a commit or a rollback, or the KV cache is about to be released."""
        scheduler = self._scheduler
        current_platform.synchronize()
        if commit.adapter is not None:
            self._adapter_switched(adapter_id(commit.adapter), commit)
            return
        self._epoch = commit.epoch
        self._fence_queued()
        if role == "target":
            self._half_prefilled = scheduler.chunked_req
        if role == "target" and commit.version is not None:
            self.relabel(commit.version)
        self._caches.refresh()
        # The fence has made old prefixes unreachable, so a flush only frees them sooner.
        if commit.flush and scheduler.is_fully_idle(ignore_waiting=scheduler._engine_paused):
            scheduler.flush_cache(empty_cache=commit.empty_cache)
        runner = scheduler.tp_worker.model_runner
        if role == "target" and commit.origin:
            path, load_format = commit.origin
            runner.model_config.model_path = path
            runner.update_model_fields(
                runner.model, model_path=path, load_format=load_format, load_config=runner.load_config
            )
        if commit.recapture and runner.device != "cpu":
            runner.weight_updater.recapture_cuda_graph()

    def _adapter_switched(self, id: str, commit: Commit) -> None:
        assert self.adapters
        self.adapters.switched(id, commit.epoch)
        self._fence_queued(id)
        if (chunked := self._scheduler.chunked_req) is not None and chunked.lora_id == id:
            self._half_prefilled = chunked
        self._after_old_results(functools.partial(self.adapters.relabel, id, commit.version))

    def fence(self, request: Any) -> None:
        """Key a request's prefix by the current epoch. Called when it is queued, and for queued ones at a commit."""
        name = self.adapters.admit(request) if self.adapters else None
        epochs = self._epoch, self.adapters.epochs.get(request.lora_id) if self.adapters else None
        if not (epoch := "+".join(filter(None, epochs))):
            return
        own_key = vars(request).setdefault("extra_key_as_sent", request.extra_key)
        # The epoch comes first, since KV events find a request's LoRA adapter by the end of its key.
        request.extra_key = f"weights={epoch}|{own_key or ''}"
        if request.lora_id is not None:
            self._scheduler._record_kv_event_lora_name(request, name)
        # A streaming session holds its KV outside the prefix tree, from turn to turn. A turn that is being refused
        # may have arrived while another runs on that KV.
        if _in_streaming_session(request) and request.to_finish is None and not request.finished():
            session = request.session
            if vars(session).get("weights_epoch") != epoch:
                self._scheduler.tree_cache.release_session(session.session_id)
                request.detach_kv()
            session.weights_epoch = epoch

    def _fence_queued(self, lora_id: str | None = None) -> None:
        scheduler = self._scheduler
        mode, queued = scheduler.disaggregation_mode, list(scheduler.waiting_queue)
        if mode == DisaggregationMode.PREFILL:
            queued += scheduler.disagg_prefill_bootstrap_queue.queue
        elif mode == DisaggregationMode.DECODE:  # This queue yields requests, or wrappers of them.
            queued += [getattr(each, "req", each) for each in scheduler.disagg_decode_prealloc_queue.queue]
        for request in (each for each in queued if lora_id in (None, each.lora_id)):
            # KV that a request has merely borrowed from its session can be dropped. Transferred KV cannot.
            if not request.kv.holds_kv or (mode == DisaggregationMode.NULL and _in_streaming_session(request)):
                if scheduler.enable_hicache_storage:  # A prefetch under the old key may be under way.
                    scheduler.tree_cache.release_aborted_request(request.cache_request_handle)
                self.fence(request)

    def before_step(self) -> None:
        """Called before the scheduler picks its next batch, the one point at which a chunked prefill can be stopped."""
        scheduler, request, self._half_prefilled = self._scheduler, self._half_prefilled, None
        if (aborted := scheduler._pending_chunked_abort_req) is not None:
            # If it was retracted since its abort, SGLang would run its whole prefill again before ending it.
            if aborted in scheduler.waiting_queue:
                scheduler.abort_request(AbortReq(rid=aborted.rid))
        elif request is not None and request is scheduler.chunked_req and self._can_restart(request):
            scheduler.chunked_req, self._restarting = None, request
            if not self._has_pending_result():
                self.results_processed()

    def _can_restart(self, request: Any) -> bool:
        """With no token yet, no span would show that older weights computed part of its prompt, or half a picture.

        It starts again only once, or frequent commits could keep a long prompt from ever finishing.
        """
        is_local = self._scheduler.disaggregation_mode == DisaggregationMode.NULL
        shares_kv = _in_streaming_session(request) or vars(request).get("beam_group") is not None
        is_fresh = not request.output_ids and not vars(request).get("was_restarted")
        return is_local and is_fresh and not shares_kv

    def _restart(self, request: Any) -> None:
        scheduler, request.was_restarted = self._scheduler, True
        retract_all(
            reqs=[request],
            req_to_token_pool=scheduler.req_to_token_pool,
            token_to_kv_pool_allocator=scheduler.token_to_kv_pool_allocator,
            tree_cache=scheduler.tree_cache,
            hisparse_coordinator=scheduler.hisparse_coordinator,
        )
        self.fence(request)
        scheduler.waiting_queue.insert(0, request)
        scheduler.running_batch.batch_is_full = False

    def relabel(self, version: str) -> None:
        """Label the tokens that are sampled from now on with this version."""
        self._after_old_results(functools.partial(self._end_spans, version))

    def _end_spans(self, version: str) -> None:
        scheduler, queue = self._scheduler, self._scheduler.waiting_queue
        scheduler.waiting_queue = [*queue, *just_launched(scheduler)]
        try:
            scheduler.record_weight_version_change(version)
        finally:
            scheduler.waiting_queue = queue

    def _after_old_results(self, relabel: Callable[[], None]) -> None:
        self._labels.append(relabel)
        if not self._has_pending_result():
            self.results_processed()

    def _has_pending_result(self) -> bool:
        """With overlap, the last step's tokens are appended to their requests only during the next step."""
        return bool(getattr(self._scheduler, "result_queue", None))

    def results_processed(self) -> None:
        """Do what had to wait for the last result of the old weights. Called after every result."""
        while self._labels:
            self._labels.pop(0)()
        if self._restarting is not None:
            request, self._restarting = self._restarting, None
            self._restart(request)

    def evict(self, is_held: bool, unavailable: str | None) -> None:
        """If no step can run, abort every request, with a 503 if `unavailable` gives a reason.

        SGLang ends a running request only at its next step, and a queued one at once. So they are retracted first.
        """
        if is_held or self._scheduler._engine_paused:
            self.settle(retract=True)
            reason = unavailable and FINISH_ABORT(unavailable, HTTPStatus.SERVICE_UNAVAILABLE).to_json()
            self._scheduler.abort_request(AbortReq(abort_all=True, finished_reason=reason))

    def evict_adapter(self, name: str) -> None:
        assert self.adapters
        self.settle(retract=True, adapter=name)
        self.adapters.abort_queued(name)

    def load(self) -> dict[str, int]:
        """How busy this scheduler is, in the fields of SGLang's former /get_load."""
        load = self._scheduler.load_inquirer.get_loads()
        return {
            "dp_rank": load.dp_rank,
            "num_reqs": load.num_running_reqs + load.num_waiting_reqs,
            "num_running_reqs": load.num_running_reqs,
            "num_waiting_reqs": load.num_waiting_reqs,
            "num_tokens": load.num_total_tokens,
        }

    def observe(self, source: str, seconds: float) -> None:
        """Record an update's duration in SGLang's own metric."""
        if self._scheduler.metrics_collector is not None:
            self._scheduler.metrics_collector.observe_weight_load(seconds, source)


def _in_streaming_session(request: Any) -> bool:
    return request.session is not None and bool(request.session.streaming)
