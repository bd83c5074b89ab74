"""What a change of one adapter means for a scheduler's requests. Those of the base and of other adapters go on."""

from typing import Any

from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.managers.schedule_batch import retract_all
from sglang.srt.runtime_context import get_serving
from sglang.srt.utils.weight_versions import WeightVersionEvent

from liveweights.server.lora import adapter_id
from liveweights.server.overlap import just_launched
from liveweights.server.releases.lora import list_as_running, pop_result

# The end of a span that has none yet. SGLang cuts each span at the request's length, and drops those after it.
_OPEN = 1 << 62


class AdapterRequests:
    """Owns each adapter's epoch and label, by SGLang's id for it. It runs on the scheduler's thread, between steps."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.epochs: dict[str, str] = {}
        """As the base's, in the key of each prefix."""
        self._labels: dict[str, str] = {}

    def admit(self, request: Any) -> str | None:
        """Label a request that is being queued, and return the name of its adapter."""
        if request.lora_id is None:
            return None
        ref = self._scheduler.tp_worker.model_runner.lora_manager.lora_refs.get(request.lora_id)
        if ref is None:  # It was on its way during the removal, and would end the scheduler.
            request.lora_id = None
            request.set_finish_with_abort("Its LoRA adapter has been removed.")
            return None
        if request.lora_id in self._labels:
            _label(request, self._labels[request.lora_id])
        return str(ref.lora_name)

    def switched(self, id: str, epoch: str) -> None:
        if id in self._scheduler.tp_worker.model_runner.lora_manager.lora_refs:
            self.epochs[id] = epoch
        else:
            self.epochs.pop(id, None)

    def relabel(self, id: str, version: str | None) -> None:
        """An adapter without a label of its own, as from stock's routes, leaves the base's on its tokens."""
        if version is None:
            self._labels.pop(id, None)
        else:
            self._labels[id] = version
        for request in self._live(id):
            _label(request, version)

    def retract(self, name: str) -> bool:
        """Send the adapter's running requests back to the queue. False where that cannot be done to them alone."""
        scheduler, id = self._scheduler, adapter_id(name)
        if not (running := self._live(id) - set(scheduler.waiting_queue)):
            return True
        is_plain = scheduler.disaggregation_mode == DisaggregationMode.NULL and scheduler.hisparse_coordinator is None
        if not is_plain or any(vars(request).get("beam_group") is not None for request in running):
            return False
        batch = self._one_running_batch()
        leaving = [each for each in (*batch.reqs, scheduler.chunked_req) if each in running and not each.finished()]
        retract_all(
            reqs=leaving,
            req_to_token_pool=scheduler.req_to_token_pool,
            token_to_kv_pool_allocator=scheduler.token_to_kv_pool_allocator,
            tree_cache=scheduler.tree_cache,
            hisparse_coordinator=None,
        )
        batch.filter_batch(keep_indices=_places(batch, running))
        batch.batch_is_full = False
        if scheduler.chunked_req in running:
            scheduler.chunked_req = None
        for request in leaving:
            scheduler._add_request_to_queue(request, is_retracted=True)
        return True

    def abort_queued(self, name: str) -> None:
        scheduler, id = self._scheduler, adapter_id(name)
        rids = tuple(request.rid for request in scheduler.waiting_queue if request.lora_id == id)
        # SGLang aborts every request whose id begins with the one that it is given, and clients choose their ids.
        spared = {each: each.rid for each in self._live(None) if each.lora_id != id and each.rid.startswith(rids)}
        for request in spared:
            request.rid = ""
        try:
            for rid in rids:
                scheduler.abort_request(AbortReq(rid=rid))
        finally:
            for request, rid in spared.items():
                request.rid = rid

    def _one_running_batch(self) -> Any:
        """Do now what the next step would begin with: take the last result, and let the last prefill join the rest."""
        scheduler = self._scheduler
        while getattr(scheduler, "result_queue", None):
            scheduler.process_batch_result(*pop_result(scheduler))
        last, scheduler.last_batch, scheduler.cur_batch_for_debug = scheduler.last_batch, None, None
        if last is not None and last is not scheduler.running_batch and last.forward_mode.is_extend():
            last.filter_batch(keep_indices=_places(last, {scheduler.chunked_req, last.chunked_req}))
            list_as_running(scheduler, last.reqs)
            if scheduler.running_batch.is_empty():
                scheduler.running_batch = last
            elif not last.is_empty():
                scheduler.running_batch.merge_batch(last)
        return scheduler.running_batch

    def _live(self, id: str | None) -> set[Any]:
        """The unfinished requests of an adapter, or with None all."""
        scheduler = self._scheduler
        every = {*scheduler.collect_inflight_reqs(), *scheduler.waiting_queue, *just_launched(scheduler)}
        every |= {scheduler.chunked_req} - {None}
        return {request for request in every if id in (None, request.lora_id) and not request.finished()}


def _places(batch: Any, leaving: set[Any]) -> list[int]:
    return [place for place, request in enumerate(batch.reqs) if request not in leaving and not request.finished()]


def _label(request: Any, version: str | None) -> None:
    """End the request's current span, and open one for this version, which hides the base's from then on."""
    events, ending = request.weight_version_events, get_serving().weight_version
    for place, event in enumerate(events):
        if event.num_output_tokens == _OPEN:
            ending = event.old_version
            del events[place:]
            break
    if request.output_ids:
        events.append(WeightVersionEvent(ending, len(request.output_ids)))
    if version is not None:
        events.append(WeightVersionEvent(version, _OPEN))
