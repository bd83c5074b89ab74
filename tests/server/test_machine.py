from types import SimpleNamespace

from liveweights.core import digest
from tests import machine
from tests.server.harness import PROMPT, logprobs


def test_any_order_of_calls(tp2, a, b, c):
    """Weights that were served before must say what they said then. The prompt is the same, so a stale prefix shows."""
    outputs = {}

    def check(answer, tensors):
        key = digest.total(digest.tensor_digest(*pair) for pair in tensors.items())
        assert logprobs(answer) == outputs.setdefault(key, logprobs(answer))

    request = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 1, "temperature": 0}, "return_logprob": True}

    def generate():
        # The second answer always comes from a cached prefix, and so by the same arithmetic.
        tp2.post("/generate", **request)
        return tp2.post("/generate", **request)

    with tp2.publisher() as publisher:
        subject = SimpleNamespace(
            versions=[version.tensors for version in (a, b, c)],
            folders=[version.path for version in (a, b, c)],
            publisher=publisher,
            post=lambda path, body: tp2.post(path, **body),
            generate=generate,
            check=check,
        )
        machine.run(subject, 5, 30, {200, 503, "staged", "in place", "new weights"})
    assert len({str(output) for output in outputs.values()}) == len(outputs) > 1
