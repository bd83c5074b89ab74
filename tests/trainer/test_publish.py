"""One call for many servers, none of which dies."""

import time
import traceback

import pytest
import torch

from liveweights import Conflict, Publisher, ServerUnavailable, Store, UpdateRefused
from liveweights.trainer.decision import Rolling
from tests import toy
from tests.trainer.tools import HIDDEN, assert_serve, big, nbytes

W0, W1, W2 = map(toy.weights, range(3))
K, O = (toy.Q.replace("q_proj", name) for name in ("k_proj", "o_proj"))  # noqa: E741


@pytest.mark.parametrize("transport", ["auto", "broadcast"])
def test_every_call_covers_every_server(start, connect, transport):
    servers = start() + start(replicas=2) + start(kind="derived")
    publisher = connect(servers, transport=transport)
    receipt = publisher.publish(W1, "1")
    assert (receipt.version, receipt.failed) == ("1", {})
    assert {(s.version, s.digest) for s in publisher.statuses().values()} == {("1", receipt.digest)}
    assert_serve(servers[:2], W1, "1")
    assert servers[2].token() == toy.token(W1, "derived")
    assert publisher.verify(W1) == []
    assert publisher.rollback().version == publisher.status().version == "default"
    assert publisher.verify(W0) == []

    publisher.sleep()
    assert [server.generate().status_code for server in servers] == [503] * 3
    publisher.wake()
    assert {status.weights for status in publisher.statuses().values()} == {"unwritten"}
    publisher.publish(W2, "2")
    assert_serve(servers[:2], W2, "2")

    connect(servers[1:2]).publish({K: W0[K]}, "2", partial=True)
    assert publisher.verify(W2) == [K]


@pytest.mark.parametrize("count", [1, 2])
def test_an_error_in_the_trainer_says_that_it_cost_the_rollback(start, connect, count):
    def tensors():
        yield from big(0).items()
        raise OSError("The trainer's disk failed.")

    publisher = connect(start(count, hidden=HIDDEN))
    publisher.publish(big(1))
    with pytest.raises(Exception, match="disk failed") as raised:
        publisher.publish(tensors())
    assert publisher.status().rollback_lost
    assert "".join(traceback.format_exception_only(raised.value)).count("cannot be rolled back") == 1


def test_a_lone_server_takes_two_calls(start, connect):
    publisher = connect(start())
    publisher.publish(W1)
    publisher.servers[0].paths.clear()
    publisher.publish(W2)
    waited_for = [path for path in publisher.servers[0].paths if path != "/note_weight_phases"]
    assert waited_for == ["/weight_status", "/publish_weights"]


def test_the_bytes_grow_with_the_nodes_and_not_with_the_servers(start, connect):
    here, there = (
        start(2, hidden=HIDDEN),
        start(2, hidden=HIDDEN, node="b") + start(hidden=HIDDEN, node="b", replicas=2),
    )
    beyond = start(hidden=HIDDEN, node="c")
    for seed, (servers, nodes) in enumerate([(here, 1), (there, 1), (here + there + beyond, 3)]):
        publisher, weights = connect(servers, delta=False), big(1 - seed % 2)
        receipt = publisher.publish(weights, seed)
        assert receipt.bytes_sent / nbytes(weights) == pytest.approx(nodes, rel=0.01)
        assert_serve(servers, weights, str(seed))
    assert sum(server.paths.count("/relay_weights") for server in publisher.servers) == 2


def test_one_refusal_stops_them_all_unless_enough_are_left(start, connect):
    servers = start(3)
    servers[1].post("/begin_weight_update").raise_for_status()
    with pytest.raises(Conflict, match=f"1 of 3 servers failed.*\n{servers[1].url}: Transaction"):
        connect(servers).publish(W1, "1")
    assert_serve(servers, W0, "default")
    assert servers[0].status()["transaction"] is servers[2].status()["transaction"] is None

    publisher = connect(servers, min_servers=2)
    assert list(publisher.publish(W1, "1").failed) == [servers[1].url]
    assert_serve(servers[::2], W1, "1")
    assert publisher.status().version == "1"
    # The straggler has nothing to undo, and is where the rest go back to.
    assert publisher.rollback().failed == {}
    assert_serve(servers, W0, "default")


@pytest.mark.parametrize("node", [None, "b"])
def test_bad_weights_are_refused_everywhere(start, connect, node):
    publisher = connect(servers := start(2, node=node))

    def failing():
        yield toy.Q, W1[toy.Q]
        raise ZeroDivisionError

    with pytest.raises(UpdateRefused, match=f"{toy.NORM}: holds NaN") as refusal:
        publisher.publish(W1 | {toy.NORM: W1[toy.NORM] * torch.nan})
    assert refusal.value.kind == "finite"
    with pytest.raises(ZeroDivisionError):
        publisher.publish(failing())
    assert_serve(servers, W0, "default")
    publisher.publish(W1, "1")
    assert_serve(servers, W1, "1")


def test_a_server_with_another_model_is_named_before_anything_is_sent(start, connect):
    servers = start(hidden=32) + start(2)
    publisher = connect(servers)
    with pytest.raises(UpdateRefused, match=f"{servers[0].url} serves another model"):
        publisher.publish(W1)
    assert not any("/publish_weights" in server.paths for server in publisher.servers)


def test_a_partial_update_never_gives_two_models_one_label(start, connect):
    servers = start(3)
    connect(servers[:1]).publish(W1, "1")
    with pytest.raises(Conflict, match=f"{servers[0].url}: It would serve other values"):
        connect(servers).publish({K: W2[K]}, "2", partial=True)
    assert_serve(servers[1:], W0, "default")


def test_nothing_is_rolled_back_unless_all_can_be(start, connect):
    publisher = connect(servers := start(2))
    publisher.publish(W1, "1")
    with pytest.raises(UpdateRefused):
        connect(servers[:1]).publish(W2 | {toy.NORM: W2[toy.NORM] * torch.inf})
    with pytest.raises(Conflict, match="None was rolled back"):
        publisher.rollback()
    assert_serve(servers, W1, "1")


def test_one_tensor_under_two_names_is_sent_twice_unless_the_server_ties_them(start, connect):
    publisher = connect(servers := start())
    weights = W1 | {O: W1[toy.Q], toy.HEAD: W1[toy.EMBEDDING]}
    assert publisher.publish(weights, "1").bytes_sent < nbytes(W1) + W1[toy.EMBEDDING].nbytes
    assert_serve(servers, weights, "1")
    assert publisher.verify({toy.Q: W2[toy.Q], O: W2[toy.Q]}) == [toy.Q, O]
    publisher.publish({toy.Q: W2[toy.Q], O: W2[toy.Q]}, "2", partial=True)
    assert_serve(servers, W1 | {toy.Q: W2[toy.Q], O: W2[toy.Q]}, "2")


@pytest.mark.parametrize("source", ["weights", "store", "copy"])
def test_servers_that_join_are_brought_level(start, connect, tmp_path, source):
    first, *others = start(3)
    publisher = connect([first], delta=source == "copy")
    receipt = publisher.publish(W1, "1")
    Store(tmp_path).publish(W1, version="1")
    publisher.servers += connect(others).servers
    urls = [server.url for server in others]
    if source != "copy":
        assert list(publisher.level().behind) == urls
        wrong = publisher.level(W2)
        assert "other values than the fleet" in wrong.behind[urls[0]]
        assert_serve(others, W0, "default")
    leveling = publisher.level(**{"weights": {"weights": W1}, "store": {"store": str(tmp_path)}, "copy": {}}[source])
    assert (leveling.version, leveling.digest, leveling.caught_up, leveling.behind) == ("1", receipt.digest, urls, {})
    assert_serve([first, *others], W1, "1")
    assert publisher.level(W1).caught_up == []


def test_a_fleet_that_was_replaced_whole_gets_the_last_version(start, connect):
    publisher = connect(start(), delta=True)
    publisher.publish(W1, "1")
    publisher.servers += connect(fresh := start(2)).servers
    publisher.servers.pop(0).close()
    assert publisher.level().behind == {}
    assert_serve(fresh, W1, "1")


def test_a_rolling_commit_is_checked_on_its_first_batch(start, connect):
    publisher = connect(servers := start(3))
    seen = []

    def check(urls):
        seen.append((urls, [server.status()["version"] for server in servers]))
        return servers[0].token() == toy.token(W1)

    publisher.publish(W1, "1", rolling=Rolling(2, check))
    assert seen == [([servers[0].url, servers[1].url], ["1", "1", "default"])]
    with pytest.raises(UpdateRefused, match=f'"2" failed its check on {servers[0].url}'):
        publisher.publish(W2, "2", rolling=Rolling(check=check))
    with pytest.raises(ZeroDivisionError):
        publisher.publish(W2, "2", rolling=Rolling(check=lambda urls: 1 / 0))
    assert_serve(servers, W1, "1")
    assert [status.transaction for status in publisher.statuses().values()] == [None] * 3


def test_the_check_moves_on_from_a_first_batch_that_died(start, connect):
    publisher, seen = connect(servers := start(3), min_servers=2), []
    publisher.servers[0].before["/commit_weight_update"] = servers[0].stop
    receipt = publisher.publish(W1, "1", rolling=Rolling(check=lambda urls: not seen.append(urls)))
    assert (seen, list(receipt.failed)) == ([[servers[1].url]], [servers[0].url])
    assert_serve(servers[1:], W1, "1")


def test_a_failed_check_names_a_server_that_it_could_not_roll_back(start, connect):
    publisher = connect(servers := start(2))
    with pytest.raises(UpdateRefused) as refusal:
        publisher.publish(W1, "1", rolling=Rolling(check=lambda urls: servers[0].stop()))
    assert f"{servers[0].url} was not rolled back" in str(refusal.value)


def test_a_check_is_refused_where_it_could_not_be_undone(start, connect):
    with pytest.raises(Conflict, match="in place"):
        connect(start(kind="repacked")).publish(W1, rolling=Rolling(check=bool))


def test_votes_outlast_a_check_that_is_longer_than_the_servers_timeout(start, connect):
    publisher = connect(servers := start(2, timeout=6.0), patience=6.0, delta=False)
    receipt = publisher.publish(W1, "1", rolling=Rolling(check=lambda urls: not time.sleep(7)))
    assert receipt.failed == {}
    assert_serve(servers, W1, "1")


@pytest.mark.parametrize(
    "options",
    [{"min_servers": 0}, {"patience": 0}, {"timeout": float("nan")}, {"transport": "pigeon"}],
    ids=str,
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(UpdateRefused, match=next(iter(options))):
        Publisher([], **options)


def test_too_few_servers_or_one_listed_twice(start, connect):
    (server,) = start()
    with pytest.raises(UpdateRefused, match="twice"):
        Publisher([server.url, f"{server.url}/"])
    with pytest.raises(ServerUnavailable, match="needs 2 or more servers, and has 1"):
        connect([server], min_servers=2).publish(W1)
    with pytest.raises(ServerUnavailable, match="has 0"):
        connect([]).publish(W1)
