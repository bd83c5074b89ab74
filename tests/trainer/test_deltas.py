"""Deltas through `Publisher`, on each channel, and the way back to whole weights."""

import pytest
import torch

from liveweights import UpdateRefused
from liveweights.trainer.chooser import Chooser
from tests import toy
from tests.trainer.tools import assert_serve, interrupted, nbytes, stepped

W1 = toy.weights(1, 256)
W2 = stepped(W1, 2)
W3 = stepped(W2, 3)
COPY = nbytes(W1)


@pytest.fixture(params=["shm", "broadcast", "relay"])
def fleet(request, start, connect):
    """Servers on `W1`, and the publisher that sent it."""

    def fleet(count, **arguments):
        is_relayed = request.param == "relay"
        servers = start(count, hidden=256, node="b" if is_relayed else None, **arguments)
        publisher = connect(servers, transport="auto" if is_relayed else request.param, delta=True)
        assert not publisher.publish(W1, "1").delta
        return servers, publisher

    return fleet


def test_a_step_goes_as_a_small_delta(fleet):
    servers, publisher = fleet(2, replicas=2)
    # In the trainer's dtype, with a tied head, a tensor that the loader ignores and one that changed throughout.
    changed = W3 | {toy.NORM: -W3[toy.NORM]}
    extras = {toy.HEAD: W3[toy.EMBEDDING].clone(), toy.IGNORED: torch.ones(4)}
    for label, served, sent in [("2", W2, W2), ("3", changed, {n: t.float() for n, t in changed.items()} | extras)]:
        receipt = publisher.publish(sent, label)
        assert receipt.delta and receipt.bytes_sent < COPY / 50
        assert_serve(servers, served, label)
    assert receipt.ignored == [toy.IGNORED]
    assert publisher.publish(changed, "same").digest == receipt.digest
    assert publisher.publish({toy.Q: W2[toy.Q]}, "4", partial=True).delta
    assert_serve(servers, changed | {toy.Q: W2[toy.Q]}, "4")


def test_whole_weights_follow_a_rollback_a_refusal_or_a_wake(fleet):
    servers, publisher = fleet(1)

    def refused():
        with pytest.raises(UpdateRefused, match="NaN"):
            publisher.publish(W2 | {toy.Q: W2[toy.Q].index_fill(0, torch.tensor(0), torch.nan)})

    for upset in (publisher.rollback, refused, lambda: (publisher.sleep(), publisher.wake())):
        upset()
        assert not publisher.publish(W2, "2").delta
        assert_serve(servers, W2, "2")
        assert publisher.publish(W3, "3").delta


def test_a_second_writer_that_comes_after_the_status_costs_a_second_stream(fleet, connect):
    servers, publisher = fleet(1)
    publisher.servers[0].before["/publish_weights"] = lambda: connect(servers, transport="shm").publish(W3, "other")
    receipt = publisher.publish(iter(W2.items()), "2")
    assert (receipt.delta, receipt.caught_up) == (False, [servers[0].url])
    assert receipt.bytes_sent > COPY
    assert_serve(servers, W2, "2")


@pytest.mark.parametrize("partial", [False, True])
def test_a_server_on_another_base_catches_up_while_the_rest_get_deltas(fleet, connect, partial):
    servers, publisher = fleet(3)
    connect(servers[:1], transport="shm").publish(toy.weights(9, 256), "other")
    sent = {toy.Q: W2[toy.Q]} if partial else W2
    receipt = publisher.publish(sent, "2", partial)
    assert (receipt.delta, receipt.caught_up, receipt.failed) == (True, [servers[0].url], {})
    assert COPY < receipt.bytes_sent < 1.1 * COPY
    assert_serve(servers, W1 | sent, "2")
    assert publisher.publish(W3, "3").caught_up == []


@pytest.mark.parametrize(("kind", "as_delta"), [("derived", True), ("packed for good", False), ("repacked", False)])
def test_only_a_model_with_a_copy_plan_gets_deltas(start, connect, kind, as_delta):
    servers = start(hidden=256, kind=kind)
    publisher = connect(servers, delta=True)
    publisher.publish(W1)
    assert publisher.publish(W2).delta == as_delta
    assert servers[0].token() == toy.token(W2, kind)


@pytest.mark.parametrize(("node", "as_delta"), [(None, False), ("b", True)])
def test_by_default_deltas_are_tried_only_between_nodes(start, connect, node, as_delta):
    publisher = connect(start(hidden=256, node=node))
    publisher.publish(W1)
    assert publisher.publish(W2).delta == as_delta


def _choices(delta_seconds, whole_seconds, updates):
    """Like a publisher, it has a base only after an update for which deltas were wanted."""
    chooser, has_base, choices = Chooser(), False, ""
    for _ in range(updates):
        as_delta, has_base = has_base and chooser.wants_delta, chooser.wants_delta
        is_first = "dw"[not as_delta] not in choices
        chooser.record(as_delta, (delta_seconds if as_delta else whole_seconds) * (3 if is_first else 1))
        choices += "dw"[not as_delta]
    return choices


def test_the_faster_kind_is_chosen_and_deltas_are_tried_again():
    assert _choices(1, 10, 50) == "w" + "d" * 49
    assert _choices(1, 1.2, 50).endswith("d" * 40)
    slower = _choices(2, 1, 100)
    assert slower.count("d") < 10 and "d" in slower[30:]


def test_an_update_that_fails_half_way_leaves_no_wrong_base(start, connect):
    publisher = connect(servers := start(hidden=256), delta=True)
    publisher.publish(W1, "1")
    with pytest.raises(UpdateRefused, match="are tied"):
        publisher.publish(W2 | {toy.HEAD: W3[toy.EMBEDDING]}, "2")
    assert not publisher.publish(W2, "2").delta
    with pytest.raises(ZeroDivisionError):
        publisher.publish(interrupted(W3, lambda: 1 / 0), "3")
    assert_serve(servers, W2, "2")
    assert [publisher.publish(weights, "3").delta for weights in (W3, W2)] == [False, True]
    assert_serve(servers, W2, "3")
