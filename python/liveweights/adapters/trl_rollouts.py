"""The rollout loop of TRL 1.20's `AsyncGRPOTrainer`, on SGLang's /generate."""

import functools

from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, TurnRecord

from liveweights.adapters.completion import completions, generate_request
from liveweights.errors import Kind, ServerUnavailable, UpdateRefused

# As TRL's own loop, which thereby outlasts a server's restart.
_ATTEMPTS = 30


class RolloutLoop(AsyncRolloutLoop):
    """Runs in TRL's rollout worker, in place of a loop that reads token ids in a form that only vLLM returns."""

    async def generate_one_turn(self, prompt_ids: list[int]) -> TurnRecord:
        body = generate_request(
            [prompt_ids],
            top_logprobs=self.num_sampler_logprobs,
            max_new_tokens=self.config.max_completion_length,
            temperature=self.config.temperature,
            min_p=self.config.min_p or 0.0,
            stop_token_ids=list(self.eos_token_ids),
        )
        send = functools.partial(self._post, "/generate", body, self.config.vllm_server_timeout)
        # An update may abort the request, and TRL would train on its fragment.
        for _ in range(_ATTEMPTS):
            (found,) = completions(await self._retry(send, "SGLang /generate", _ATTEMPTS))
            if found.finish_reason != "abort":
                break
        else:
            raise ServerUnavailable(f"The server aborted a request {_ATTEMPTS} times.", Kind.ABORTED)
        tops = found.ranked() if self.num_sampler_logprobs else None
        return TurnRecord(prompt_ids, found.token_ids, found.logprobs, output_sampler_logprobs=tops)

    async def _check_sampling_replay(self) -> None:
        if self.sampling_replay:
            raise UpdateRefused("Leave top_p at 1 and top_k at 0: this loop does not get the sets that they leave.")
