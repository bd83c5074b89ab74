"""What a change of weights means for the scheduler's requests: their KV, their prefixes and their version spans."""

from http import HTTPStatus
from typing import Any

from sglang.srt.managers.io_struct import AbortReq, ContinueGenerationReqInput, PauseGenerationReqInput
from sglang.srt.managers.schedule_batch import FINISH_ABORT
from sglang.srt.platforms import current_platform

from liveweights.ops import Commit
from liveweights.protocol import Role


class SchedulerGeneration:
    """Applies a commit to SGLang's requests and caches. Each scheduler has one, used on its thread between steps.

    It owns the epoch, a random id of the last commit. The epoch is part of every request's key in the prefix cache, so
    no request finds what other weights computed. A version label would not do, since labels can repeat.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._epoch: str | None = None
        self._labels: list[str] = []

    def settle(self, retract: bool) -> None:
        """Wait for the device. With `retract`, first send the running requests back to the queue without their KV."""
        scheduler = self._scheduler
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
        self._epoch = commit.epoch
        for request in scheduler.waiting_queue:
            if not request.kv.holds_kv:
                self.fence(request)
        if role == "target" and commit.version is not None:
            self.relabel(commit.version)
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

    def fence(self, request: Any) -> None:
        """Key a request's prefix by the current epoch. Called when it is queued, and for queued ones at a commit."""
        if self._epoch is not None:
            own_key = vars(request).setdefault("extra_key_as_sent", request.extra_key)
            request.extra_key = f"{own_key or ''}|weights={self._epoch}"

    def relabel(self, version: str) -> None:
        """Label the tokens that are sampled from now on with this version."""
        self._labels.append(version)
        # With overlap, a result of the old weights may be waiting to be appended. The label changes after it.
        if not getattr(self._scheduler, "result_queue", None):
            self.results_processed()

    def results_processed(self) -> None:
        """Do what had to wait for the last result of the old weights. Called after every result."""
        while self._labels:
            self._scheduler.record_weight_version_change(self._labels.pop(0))

    def evict(self, is_held: bool, unavailable: str | None) -> None:
        """If no step can run, abort every request, with a 503 if `unavailable` gives a reason.

        SGLang ends a running request only at its next step, and a queued one at once. So they are retracted first.
        """
        if is_held or self._scheduler._engine_paused:
            self.settle(retract=True)
            reason = unavailable and FINISH_ABORT(unavailable, HTTPStatus.SERVICE_UNAVAILABLE).to_json()
            self._scheduler.abort_request(AbortReq(abort_all=True, finished_reason=reason))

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
