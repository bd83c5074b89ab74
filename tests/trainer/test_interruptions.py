"""Updates that are cut short: by Ctrl-C, by a frozen scheduler, by a vote that expires, or by an abort in place."""

import contextlib
import gc
import itertools
import random
import sys
import threading
import time

import psutil
import pytest

from liveweights import Publisher, ServerUnavailable, Store
from liveweights.trainer.decision import Rolling
from liveweights.transport.groups import Group
from tests import toy
from tests.standin import StandIn
from tests.trainer.tools import HIDDEN, Watched, assert_serve, big
from tests.waiting import until

W0, W1, W2 = map(toy.weights, range(3))
PATIENCE, TIMEOUT = 2.0, 25.0


def is_idle(servers):
    return not any(server.status()["transaction"] for server in servers)


def test_a_commit_wins_after_its_publisher_is_killed_and_the_other_vote_expires(start, connect, nursery):
    committed, expired = servers = start(2, hidden=HIDDEN, timeout=5.0)
    connect(servers).publish(big(0), "1")  # The same label as the next update's.
    doomed = nursery.fork("publisher", urls=[server.url for server in servers], point="committing")
    until(lambda: doomed.process.status() == psutil.STATUS_STOPPED)
    doomed.stop()
    until(lambda: is_idle(servers))
    successor = connect([expired, committed])
    assert list(successor.level().behind) == [expired.url]
    assert successor.level(big(1)).caught_up == [expired.url]
    assert_serve(servers, big(1), "1")


@pytest.mark.parametrize("was_checked", [None, False])
def test_one_commit_outweighs_many_lost_votes_unless_it_awaits_its_check(start, connect, tmp_path, was_checked):
    servers, store = start(3), Store(tmp_path)
    first = connect(servers)
    for label, weights in (("1", W1), ("2", W2)):
        store.publish(weights, label)
    first.publish(W1, "1")
    for server, client in zip(servers[1:], first.servers[1:], strict=True):
        client.before["/commit_weight_update"] = lambda server=server: server.post("/abort_weight_update")
    first.publish(W2, "2", rolling=None if was_checked is None else Rolling(check=bool))
    # A successor cannot know that the check passed, since no second batch committed.
    expected, label = (W2, "2") if was_checked is None else (W1, "1")
    found = connect(servers[::-1]).level(store=tmp_path)
    assert (found.version, found.behind) == (label, {})
    assert_serve(servers, expected, label)


def test_an_abort_names_the_servers_that_it_leaves_damaged(start, connect):
    servers = in_place, staged, refusing = start(kind="repacked") + start(2)
    publisher, voted = connect(servers), threading.Event()
    publisher.servers[0].after["/publish_weights"] = voted.set

    def fail_after_the_first_vote():
        assert voted.wait(60)
        raise ServerUnavailable("Lost on the way.")

    publisher.servers[2].after["/publish_weights"] = fail_after_the_first_vote
    with pytest.raises(ServerUnavailable, match=f"(?s){refusing.url}.*damaged.*{in_place.url}") as raised:
        publisher.publish(W1, "1")
    assert staged.url not in str(raised.value)
    assert in_place.generate().status_code == 503
    assert_serve([staged], W0, "default")


def test_a_server_that_is_damaged_when_another_dies_mid_stream_is_named_too(start, connect):
    servers = in_place, victim = start(hidden=HIDDEN, staging="in_place") + start(hidden=HIDDEN)

    def weights():
        for index, pair in enumerate(big(1).items()):
            if index == 6:
                victim.stop()
            if index > 6:
                time.sleep(0.2)  # For the publisher to hear of it before the stream ends.
            yield pair

    with pytest.raises(ServerUnavailable, match=f"(?s){victim.url}.*damaged {in_place.url}"):
        connect(servers).publish(weights(), "1")
    assert in_place.generate().status_code == 503


CALLS = {
    "publish": lambda publisher, _: [publisher.publish(W2, n).failed for n in "23"][-1],
    "drain": lambda publisher, _: publisher.publish(W2, "2", in_flight="drain").failed,
    "verify": lambda publisher, _: publisher.verify(W1) == [],
    "level": lambda publisher, _: publisher.publish(W2, "2") and publisher.level(W2).behind,
    "rollback": lambda publisher, _: publisher.rollback().failed,
    "pull": lambda publisher, store: publisher.pull("2", store).failed,
    "sleep": lambda publisher, _: publisher.sleep(),
    "manifest": lambda publisher, _: Publisher(publisher.servers, min_servers=1, patience=PATIENCE).manifest(),
}


@pytest.mark.parametrize(
    "call", [pytest.param(call, marks=() if call in ("publish", "verify") else pytest.mark.slow) for call in CALLS]
)
def test_a_frozen_scheduler_costs_patience_and_never_the_timeout(stack, tmp_path, call):
    """Its HTTP server still answers, so its status looks healthy."""
    frozen, healthy = (stack.enter_context(StandIn(timeout=120.0)) for _ in range(2))
    clients = [Watched(server.url) for server in (frozen, healthy)]
    for client in clients:
        client.timeout = TIMEOUT
    publisher = stack.enter_context(Publisher(clients, min_servers=1, timeout=TIMEOUT))
    Store(tmp_path).publish(W2, "2")
    publisher.publish(W1, "1")
    publisher.patience, thawed = PATIENCE, threading.Event()
    stack.callback(thawed.set)

    def freeze():
        frozen.schedulers[0].tell(thawed.wait)

    if call == "drain":
        clients[0].before["/commit_weight_update"] = freeze
    else:
        freeze()
    started = time.monotonic()
    outcome = CALLS[call](publisher, str(tmp_path))
    assert time.monotonic() - started < TIMEOUT
    assert list(outcome) == [frozen.url] if isinstance(outcome, dict) else outcome


def test_a_slow_server_whose_scheduler_answers_gets_the_whole_timeout(start, connect):
    publisher = connect(servers := start(2))
    publisher.publish(W1, "1")
    publisher.patience = PATIENCE
    publisher.servers[0].before["/rollback_weights"] = lambda: time.sleep(1.5 * PATIENCE)
    assert publisher.rollback().failed == {}
    assert_serve(servers, W0, "default")


def test_a_checked_commit_stays_when_the_last_server_has_lost_its_vote(start, connect):
    first = connect(servers := start(3))
    first.servers[2].before["/commit_weight_update"] = lambda: servers[2].post("/abort_weight_update")
    first.publish(W1, "1", rolling=Rolling(2, bool))
    assert connect(servers[::-1]).level(W1).caught_up == [servers[2].url]
    assert_serve(servers, W1, "1")


def test_a_scheduler_that_is_busy_releasing_its_memory_is_not_taken_for_frozen(stack):
    slow, prompt = (stack.enter_context(StandIn()) for _ in range(2))
    slow.schedulers[0].pause = lambda tag: time.sleep(PATIENCE)
    stack.enter_context(Publisher([slow.url, prompt.url], patience=PATIENCE)).sleep()
    assert slow.status()["weights"] == "released"


@contextlib.contextmanager
def ctrl_c_at(step):
    """Python raises a pending KeyboardInterrupt on entering a function and after a C call. This counts those points."""
    steps = itertools.count()

    def interrupt(frame, event, _):
        if event in ("call", "c_return") and "/liveweights/" in frame.f_code.co_filename and next(steps) == step:
            raise KeyboardInterrupt

    gc.disable()  # An interrupt inside a finalizer would be swallowed.
    sys.setprofile(interrupt)
    try:
        yield steps
    finally:
        sys.setprofile(None)
        gc.enable()


def held():
    """This process's threads, and its sockets other than HTTP's."""
    gc.collect()
    return threading.active_count(), len(psutil.Process().net_connections("unix"))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("count", "node", "rolling", "tries"),
    [
        (1, None, None, 25),
        (2, None, None, 25),
        (2, None, Rolling(check=bool), 15),
        pytest.param(2, None, None, 300, marks=pytest.mark.slow),
        pytest.param(2, "b", None, 300, marks=pytest.mark.slow),
        pytest.param(1, "b", None, 40, marks=pytest.mark.slow),
    ],
)
def test_ctrl_c_anywhere_ends_the_update_at_once_and_leaks_nothing(start, connect, count, node, rolling, tries):
    servers = start(count, node=node, timeout=40.0)
    publisher, labels = connect(servers, delta=False), {"1": W1, "2": W2}
    publisher.publish(W1, "1")
    with ctrl_c_at(-1) as steps:
        publisher.publish(W1, "1", rolling=rolling)
    total, before = next(steps), held()
    # Most points are in the checks before anything is sent, so the draws lean toward the end.
    for step in (int(total * random.Random(seed).random() ** 0.5) for seed in range(tries)):
        started, kept = time.monotonic(), None
        try:
            with ctrl_c_at(step):
                publisher.publish(W2, "2", rolling=rolling)
        except KeyboardInterrupt as error:
            kept = error  # As an interactive session does, with every frame that the traceback holds.
        until(lambda: is_idle(servers))
        assert time.monotonic() - started < 20, f"At step {step} it waited for a timeout."
        label = servers[0].status()["version"]
        assert_serve(servers, labels[label], label)
        del kept
        assert publisher.publish(W1, "1").failed == {}
    until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)), 30)


def test_ctrl_c_does_not_wait_for_a_server_that_has_stopped_reading(start, connect):
    (server,) = start(hidden=HIDDEN)

    def interrupted():
        yield next(iter(big(1).items()))
        server.freeze()
        raise KeyboardInterrupt

    publisher, started = connect([server], timeout=TIMEOUT), time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        publisher.publish(interrupted(), "1")
    assert time.monotonic() - started < TIMEOUT
    server.thaw()
    until(lambda: is_idle([server]))
    assert_serve([server], big(0), "default")


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError], ids=["Ctrl-C", "a broken broadcast"])
def test_an_update_whose_request_arrives_after_its_abort_is_ended(start, connect, monkeypatch, failure):
    """The broadcast has queued its frames by then, so the servers would vote, and be busy until that expires."""
    publisher = connect(servers := start(2), transport="broadcast", delta=False)
    publisher.publish(W1, "1")
    on_their_way, arrived, answered = threading.Barrier(3), threading.Event(), threading.Semaphore(0)
    late = threading.Timer(1.5, arrived.set)  # Closing the group takes a second, and then the abort goes out.

    def delayed(call):
        def delayed_call(path, *arguments):
            if path != "/publish_weights":
                return call(path, *arguments)
            on_their_way.wait(60)
            arrived.wait(60)
            try:
                return call(path, *arguments)
            finally:
                answered.release()

        return delayed_call

    def fail(*_):
        on_their_way.wait(60)
        late.start()
        raise failure

    for client in publisher.servers:
        monkeypatch.setattr(client, "call", delayed(client.call))
    monkeypatch.setattr(Group, "wait", fail)
    with pytest.raises((KeyboardInterrupt, ServerUnavailable)):
        publisher.publish(W2, "2")
    assert all(answered.acquire(timeout=60) for _ in servers)
    until(lambda: is_idle(servers), 30)
    assert_serve(servers, W1, "1")
