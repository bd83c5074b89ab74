"""Generation load, and the check of every token against transformers' model of the version that it is labelled with."""

import copy
import functools
import threading
import time
from collections import Counter

import torch

TOKENS = 6
PROMPT = [1, 17, 42, 99, 250, 7, 133, 64]
ADAPTER = "policy"


class Load:
    """Two clients ask the base, and one the adapter."""

    def __init__(self, server):
        self._server, self._done = server, threading.Event()
        self._answers = []
        self._clients = [server.pool.submit(self._ask, adapter) for adapter in (None, None, ADAPTER)]

    def stop(self):
        """Each answer, with the times of its request and its reply."""
        self._done.set()
        for client in self._clients:
            client.result()
        return self._answers

    def _ask(self, adapter):
        sampling = {"max_new_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
        request = {"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": True, "lora_path": adapter}
        while not self._done.is_set():
            asked = time.monotonic()
            response = self._server.post("/generate", **request)
            self._answers.append((asked, time.monotonic(), adapter, response.status_code, response.json()))
            time.sleep(0 if response.is_success else 0.02)


def judge(answers, models, tolerance, excuses):
    """Count the answers by verdict. A label ends in the index of its model. `excuses` are the times of each outage."""

    @torch.no_grad()
    def follows(steps, on_adapter, ids, cache):
        """A token follows either from the KV cache so far or, after a retraction, from its own version alone.

        An adapter's label does not say which base was under it, so any will do.
        """
        if not steps:
            return True
        index, token, logprob = steps[0]
        for model in [
            each for key, each in models.items() if key == ((key[0], index) if on_adapter else (index, None))
        ]:
            for past in [copy.deepcopy(cache), None] if cache else [None]:
                result = model(torch.tensor([ids[-1:] if past else ids]), past_key_values=past, use_cache=True)
                logprobs = result.logits[0, -1].log_softmax(-1)
                fits = max(abs(logprobs[token] - logprob), logprobs.max() - logprobs[token]) < tolerance
                if fits and follows(steps[1:], on_adapter, [*ids, token], result.past_key_values):
                    return True
        return False

    @functools.cache
    def is_right(steps, on_adapter):
        return follows(steps, on_adapter, PROMPT, None)

    def verdict(asked, answered, adapter, status_code, body):
        def is_during(outage):
            return any(start < answered and asked < end for start, end in excuses[outage])

        if status_code != 200:
            return "503 while asleep" if status_code == 503 and is_during("sleep") else "lost"
        meta = body["meta_info"]
        labels = [
            span["version"] for span in meta.get("weight_versions") or () for _ in range(span["start"], span["end"])
        ]
        said = meta.get("output_token_logprobs") or []
        if len(labels) != len(said):
            return "wrong"
        steps = (
            (int(label.split("/")[-1]), token, round(p, 4)) for label, (p, token, _) in zip(labels, said, strict=True)
        )
        if not is_right(tuple(steps), adapter is not None):
            return "wrong"
        if len(said) < TOKENS:
            return "aborted as asked" if is_during("abort") else "lost"
        return "right" if len(set(labels)) == 1 else "right, across a commit"

    return Counter(verdict(*answer) for answer in answers)
