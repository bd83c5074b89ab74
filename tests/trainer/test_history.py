"""What a server remembers and logs of its updates, and where a receipt says that the time went."""

import logging
import time

import pytest
import torch

from liveweights import Publisher, UpdateRefused
from liveweights.protocol import MAX_EVENTS
from liveweights.worker.transaction import Transaction
from tests import toy, toy_lora
from tests.standin import StandIn
from tests.trainer.tools import stepped
from tests.worker.world import digest_of_checkpoint

W0, W1, W2 = (toy.weights(seed, 256) for seed in range(3))
DELAY = 0.5


@pytest.fixture
def server(request):
    with StandIn(hidden=256, **getattr(request, "param", {})) as server:
        yield server


@pytest.fixture
def publisher(server):
    with Publisher(server.url) as publisher:
        yield publisher


def test_each_kind_of_event_is_kept_and_logged_in_one_line(server, publisher, caplog):
    caplog.set_level(logging.INFO, "liveweights.control.history")
    started, receipt = time.time(), publisher.publish(W1, "two\nlines")
    with pytest.raises(UpdateRefused):
        publisher.publish(W2 | {toy.NORM: W2[toy.NORM] * torch.inf}, "bad")
    server.post("/begin_weight_update", client="slime")
    server.post("/abort_weight_update")
    server.post("/begin_weight_update")
    server.fall_silent()
    publisher.publish(W2, "2")
    publisher.rollback()
    publisher.sleep(keep_weights=True)
    publisher.wake()

    commit, refusal, abort, expiry, _, rollback, *rest = events = publisher.history()
    kinds = ["commit", "refusal", "abort", "expiry", "commit", "rollback", "sleep", "wake"]
    assert [event.kind for event in events] == kinds
    assert (commit.version, commit.digest, commit.owner) == ("two\nlines", digest_of_checkpoint(W1), publisher.owner)
    assert (commit.nbytes, commit.pause_seconds) == (sum(each.nbytes for each in W1.values()), receipt.pause_seconds)
    assert (refusal.error, refusal.version, toy.NORM in refusal.reason) == ("finite", "bad", True)
    assert "slime" in abort.owner and "expired" in expiry.reason
    assert (rollback.version, rollback.digest) == (commit.version, commit.digest)
    assert all("liveweights in process" in event.owner for event in (rollback, *rest))
    assert all(started <= event.time <= time.time() and event.server == server.url for event in events)
    lines = [record.getMessage() for record in caplog.records if record.name.endswith("history")]
    assert lines == [f"liveweights {event}" for event in events] and "\n" not in "".join(lines)


@pytest.mark.parametrize("call", ["publish", "publish_async"])
def test_what_the_publisher_refuses_itself_is_recorded_and_counted(server, publisher, call):
    for weights, version in ((W1 | {toy.Q: W1[toy.Q][1:]}, "1"), (42, "2"), (W1, "x" * 1000)):
        with pytest.raises(UpdateRefused):
            getattr(publisher, call)(weights, version)
    events = publisher.history()
    assert [(event.error, event.version[:1]) for event in events] == [("shape", "1"), ("type", "2"), ("request", "x")]
    assert toy.Q in events[0].reason and events[0].owner == publisher.owner
    assert server.service.history.metrics.refusals == {"shape": 1, "type": 1, "request": 1}


def test_a_stale_trainer_and_a_reused_label_are_marked(publisher):
    for weights, label in ((W0, "1"), (W1, "2"), (W1, "3"), (W2, "2"), (W1, "3"), (W2, "default")):
        publisher.publish(weights, label)
    publisher.sleep()
    publisher.wake()
    for label in ("4", "3", "3"):
        publisher.publish(W2, label)
    marks = [(event.unchanged, event.label_reused) for event in publisher.history() if event.kind == "commit"]
    stale, reused, fine = (True, False), (False, True), (False, False)
    assert marks == [stale, fine, stale, reused, fine, reused, stale, (True, True), stale]


@pytest.mark.parametrize("server", [{"lora": True}], indirect=True)
def test_an_adapters_scale_counts_as_part_of_its_weights(publisher):
    for label, alpha in (("1", 8), ("2", 8), ("3", 16), ("3", 32)):
        publisher.publish(toy_lora.weights(1, hidden=256), label, adapter="a", config=toy_lora.config(lora_alpha=alpha))
    marks = [(event.unchanged, event.label_reused) for event in publisher.history()]
    assert marks == [(False, False), (True, False), (False, False), (False, True)]


def test_weights_that_come_back_after_a_lone_bucket_are_a_change(server, publisher):
    publisher.publish(W1, "1")
    server.send({toy.NORM: W2[toy.NORM]}).raise_for_status()
    publisher.publish(W1, "2")
    assert not publisher.history()[-1].unchanged


@pytest.mark.parametrize("server", [{}, {"shadow": "journal"}], indirect=True, ids=["shadow", "journal"])
def test_the_share_of_values_that_changed(server, publisher):
    size = server.status()["models"]["target"]["nbytes"]
    for old, new in ((W0, stepped(W0, 1, 0.03)), (W0, W1)):
        publisher.publish(old)
        expected = sum(2 * int((old[name] != new[name]).sum()) for name in old) / size
        assert publisher.publish(new).changed == publisher.history()[-1].changed == pytest.approx(expected, rel=0.1)


def test_only_the_last_thousand_are_kept(server, publisher):
    for number in range(MAX_EVENTS + 5):
        server.service.history.add("sleep", str(number))
    assert [event.owner for event in publisher.history()] == [str(number) for number in range(5, MAX_EVENTS + 5)]


def slowly(weights):
    for name, tensor in weights.items():
        time.sleep(DELAY * (name == toy.NORM))
        yield name, tensor


def test_phases_add_up_and_show_a_slow_trainer(publisher):
    receipt = publisher.publish(slowly(W1))
    assert list(receipt.phases) == ["gather", "encode", "send", "stage", "vote", "commit"]
    assert sum(receipt.phases.values()) == pytest.approx(receipt.seconds) and min(receipt.phases.values()) > 0
    assert receipt.phases["gather"] >= DELAY


@pytest.mark.parametrize("transport", ["shm", "direct"])
def test_phases_name_the_slow_server(server, monkeypatch, transport):
    stage = Transaction._stage_bucket

    def delayed(transaction, bucket):
        time.sleep(DELAY * (transaction.served.model is server.ranks[0].model))
        stage(transaction, bucket)

    monkeypatch.setattr(Transaction, "_stage_bucket", delayed)
    with StandIn(hidden=256) as quick, Publisher([quick.url, server.url], transport) as publisher:
        receipt = publisher.publish(W1)
        assert {event.server for event in publisher.history()} == {quick.url, server.url}
    assert receipt.slowest == server.url and receipt.phases["stage"] >= 0.9 * DELAY
    assert sum(receipt.phases.values()) == pytest.approx(receipt.seconds)
