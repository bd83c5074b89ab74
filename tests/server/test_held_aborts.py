"""An abort also ends the requests that wait behind a pause, which no scheduler has seen."""

import json
import uuid

import pytest

from tests.server.harness import PROMPT
from tests.waiting import until

MODES = ["abort", "retract", "in_place"]


def hold(server, rid=None, prompt=PROMPT, n=1, **more):
    """A future of the response to a request that is waiting behind the pause, and the request's id."""
    rid = rid or uuid.uuid4().hex
    sampling = {"max_new_tokens": 3, "ignore_eos": True, "n": n}
    body = {"input_ids": prompt, "sampling_params": sampling, "rid": rid, "return_logprob": True, **more}
    # A second request with the same id is refused, which shows that the first has arrived.
    twins = [server.pool.submit(server.post, "/generate", **body) for _ in range(2)]
    until(lambda: any(twin.done() for twin in twins))
    refused, held = twins if twins[0].done() else twins[::-1]
    assert "Duplicate request ID" in refused.result().text
    return held, rid


def outcomes(held):
    """How each request in the response ended, and with how many tokens."""
    response = held.result(60)
    assert response.status_code == 200, response.text
    if response.text.startswith("data: "):
        answers = [json.loads(line[5:]) for line in response.text.splitlines() if line.startswith("data: {")]
    else:
        answers = response.json() if response.text.startswith("[") else [response.json()]
    return [(each["meta_info"]["finish_reason"]["type"], len(each["output_ids"])) for each in answers]


ABORTED, RAN = ("abort", 0), ("length", 3)
WAYS = {
    "abort_all": lambda server, b: (server.ok("/abort_request", abort_all=True), server.publish(b)),
    "in_flight": lambda server, b: server.publish(b, in_flight="abort"),
    "disk": lambda server, b: server.ok("/update_weights_from_disk", model_path=b.path, abort_all_requests=True),
    "tensors": lambda server, b: server.send_tensors(b.tensors, abort_all_requests=True).raise_for_status(),
    "label": lambda server, b: server.ok("/update_weight_version", new_version="b", abort_all_requests=True),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("way", WAYS)
def test_a_held_request_ends_as_aborted_and_a_later_one_runs(tp1, mode, way, b):
    tp1.ok("/pause_generation", mode=mode)
    earlier, _ = hold(tp1)
    WAYS[way](tp1, b)
    later, _ = hold(tp1)
    tp1.ok("/continue_generation")
    assert outcomes(earlier) + outcomes(later) == [ABORTED, RAN]


@pytest.mark.parametrize("mode", MODES)
def test_an_abort_by_id_ends_that_request_alone(tp1, mode, b):
    tp1.ok("/pause_generation", mode=mode)
    (named, rid), (other, _) = hold(tp1), hold(tp1)
    batch, _ = hold(tp1, ["first", "second"], [PROMPT, PROMPT])
    tp1.ok("/abort_request", rid=rid)
    tp1.ok("/abort_request", rid="second")
    tp1.publish(b)
    tp1.ok("/continue_generation")
    assert outcomes(named) + outcomes(other) + outcomes(batch) == [ABORTED, RAN, RAN, ABORTED]


@pytest.mark.parametrize("asleep", [False, True])
def test_every_shape_of_request_is_answered_while_the_pause_lasts(tp1, asleep):
    tp1.ok("/pause_generation", mode="retract")
    shapes = [{}, {"stream": True}, {"n": 2}, {"prompt": [PROMPT] * 2}, {"prompt": [PROMPT] * 2, "stream": True}]
    held = [hold(tp1, **shape)[0] for shape in shapes]
    if asleep:
        tp1.ok("/release_memory_occupation")
    tp1.ok("/abort_request", abort_all=True)
    assert list(map(outcomes, held)) == [[ABORTED] * count for count in (1, 1, 2, 2, 2)]


def test_a_pause_that_aborts_leaves_held_requests_waiting(tp1):
    tp1.ok("/pause_generation", mode="in_place")
    held, _ = hold(tp1)
    tp1.ok("/pause_generation", mode="abort")
    tp1.ok("/continue_generation")
    assert outcomes(held) == [RAN]
