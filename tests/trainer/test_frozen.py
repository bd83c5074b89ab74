"""`frozen=`: the toy's second layer stands for a vision tower."""

import pytest

from liveweights import UpdateRefused
from tests import toy
from tests.trainer.tools import assert_serve, nbytes, stepped

TOWER = ["model.layers.1."]
START = toy.weights(0, 256)


def trained(weights):
    return {name: tensor for name, tensor in weights.items() if not name.startswith(TOWER[0])}


W1 = trained(toy.weights(1, 256))
W2 = stepped(W1, 2)


def test_only_frozen_tensors_may_be_missing(start, connect):
    publisher = connect(servers := start(hidden=256))
    short = {name: tensor for name, tensor in W1.items() if name != toy.Q}
    calls = publisher.publish, publisher.publish_async, publisher.verify
    for call in calls:
        for weights in (short, iter(short.items())):
            with pytest.raises(UpdateRefused, match=f"1 of 6 tensors are missing: {toy.Q}"):
                call(weights, frozen=TOWER)
        with pytest.raises(UpdateRefused, match=r"begins with 'visual\.'.*model\.layers\."):
            call(W1, frozen=[*TOWER, "visual."])
    for options in ({"frozen": [""]}, {"frozen": 3}, {"frozen": TOWER, "partial": True}):
        with pytest.raises(UpdateRefused, match="frozen"):
            publisher.publish(W1, **options)
    assert_serve(servers, START, "default")
    publisher.publish(iter(W1.items()), "1", frozen=TOWER[0])
    assert_serve(servers, START | W1, "1")
    publisher.publish_async(W2, "2", frozen=TOWER).result()
    assert_serve(servers, START | W2, "2")
    assert publisher.verify(W2, frozen=TOWER) == []
    publisher.publish(whole := toy.weights(3, 256), "3", frozen=TOWER)
    assert_serve(servers, whole, "3")


def test_deltas_need_no_copy_of_the_frozen_tensors(start, connect):
    publisher = connect(servers := start(2, hidden=256), delta=True)
    assert not publisher.publish(W1, "1", frozen=TOWER).delta
    receipt = publisher.publish(W2, "2", frozen=TOWER)
    assert receipt.delta and receipt.bytes_sent < nbytes(W1) / 20
    assert_serve(servers, START | W2, "2")

    connect(servers[:1]).publish(W1, "other", partial=True)
    assert publisher.level().caught_up == [servers[0].url]
    assert_serve(servers, START | W2, "2")

    publisher.publish(whole := toy.weights(5, 256) | W1, "3")
    assert_serve(servers, whole, "3")
    # The copy's tower is now stale, and must be neither a base nor sent.
    connect(servers).publish(other := toy.weights(6, 256), "other")
    assert [publisher.publish(weights, "4", frozen=TOWER).delta for weights in (W1, W2)] == [False, True]
    assert_serve(servers, other | W2, "4")


@pytest.mark.slow
def test_level_takes_weights_without_the_frozen_ones_and_a_lost_tower_is_reported(start, connect, caplog):
    servers = start(3, hidden=256)
    connect(servers[:2]).publish(W1, "1", frozen=TOWER)
    publisher = connect(servers)
    assert publisher.level(W1, frozen=TOWER).caught_up == [servers[2].url]
    assert_serve(servers, START | W1, "1")
    publisher.sleep(), publisher.wake()
    publisher.publish(W2, "2", frozen=TOWER)
    assert "Publish the whole model once" in caplog.text
