"""Stand-in servers that pull from a store."""

from typer.testing import CliRunner

from liveweights import Publisher, Store
from liveweights.cli import app
from tests import toy
from tests.standin import StandIn
from tests.trainer.tools import stepped
from tests.waiting import until


def steps(count):
    versions = [toy.weights(1)]
    while len(versions) < count:
        versions.append(stepped(versions[-1], len(versions), share=0.05))
    return versions


def command(server, *arguments):
    return CliRunner().invoke(app, [*arguments, "--url", server.url]).output


def test_a_follower_serves_what_it_has_until_a_keyframe_gets_it_past_damage(tmp_path):
    store, versions = Store(tmp_path), steps(3)
    with StandIn(follow=str(tmp_path), follow_seconds=0.05) as server, Publisher(server.url) as publisher:
        assert "empty store" in command(server, "status")
        store.publish(versions[0], "0")
        until(lambda: publisher.status().version == "0")

        server.post("/begin_weight_update").raise_for_status()  # Holds the follower off meanwhile.
        store.publish(versions[1], "1")
        (deltas,) = tmp_path.rglob("deltas.bin")
        deltas.write_bytes(deltas.read_bytes()[:-9])
        until(lambda: "1 behind" in command(server, "status"))
        server.post("/abort_weight_update").raise_for_status()
        assert "deltas.bin" in until(lambda: publisher.status().following.error)
        assert "stuck" in command(server, "status")
        assert server.token() == toy.token(versions[0])

        store.publish(versions[2], "2", keyframe=True)
        until(lambda: publisher.status().version == "2")
        assert server.token() == toy.token(versions[2])
        until(lambda: publisher.status().following.error is None)


def test_the_pull_command_reads_a_url_and_a_label_that_was_used_before():
    url, versions = "memory://reused-label", steps(4)
    store = Store(url)
    for label, weights in zip("123", versions, strict=False):
        store.publish(weights, label)
    store.prune(keep=2)
    store.publish(versions[3], "1")
    with StandIn() as server:
        for label, index in (("1", 3), ("2", 1), ("3", 2)):
            assert f'Serving version "{label}"' in command(server, "pull", label, "--store", url)
            assert server.token() == toy.token(versions[index])
        assert server.status()["last"]["delta"]


def test_an_optional_tensor_is_not_patched_on_an_unknown_base(tmp_path):
    store, versions = Store(tmp_path), steps(2)
    for label, weights in enumerate(versions):
        store.publish(weights, label)
    with StandIn() as server, Publisher(server.url) as publisher:
        manifest = server.schedulers[0].manager.rank.served["target"].survey.manifest
        vars(manifest).update(optional=frozenset([toy.Q]), required=manifest.required - {toy.Q})
        publisher.publish(versions[0] | {toy.Q: toy.weights(2)[toy.Q]}, "0")
        assert publisher.pull("1", str(tmp_path)).delta
        assert server.token() == toy.token(versions[1])
