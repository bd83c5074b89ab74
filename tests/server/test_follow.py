"""Servers that pull from a store."""

import functools

import pytest

from liveweights import Store, UpdateRefused
from tests.server.harness import Server
from tests.trainer import tools
from tests.waiting import until

stepped = functools.partial(tools.stepped, share=0.02)


def add(store, folder, tensors, label):
    """Returns the files that the version brought."""
    before = set(folder.rglob("*"))
    store.publish(tensors, version=label)
    return [file for file in set(folder.rglob("*")) - before if file.is_file()]


def flip_a_bit(files):
    file = max(files, key=lambda file: file.stat().st_size * (file.suffix != ".json"))
    data = bytearray(file.read_bytes())
    data[-20] ^= 4
    file.write_bytes(data)


def test_a_follower(a, b, tmp_path):
    folder = str(tmp_path / "a store")
    store, versions = Store(folder), {"9": b.tensors}
    versions["10"] = stepped(versions["9"], 1)
    for label, tensors in versions.items():
        store.publish(tensors, version=label)

    with Server(a, "--tp-size=2", env={"LIVEWEIGHTS_FOLLOW": folder}) as server, server.publisher() as publisher:
        assert server.generate()["meta_info"]["weight_version"] == "10"
        assert publisher.verify(versions["10"]) == []

        last, chunks = server.stream(3000)
        store.publish(stepped(versions["10"], 2), version="step 11/../x")
        until(lambda: chunks[-1]["meta_info"]["weight_version"] == "step 11/../x")
        server.ok("/abort_request", abort_all=True)
        last.result()
        status = publisher.status()
        assert (status.last.delta, status.following.behind) == (True, 0)
        assert publisher.verify(store.load("step 11/../x")) == []

        assert publisher.pull("9").version == "9"
        assert publisher.verify(b.tensors) == []
        assert publisher.status().following.behind == 2

        publisher.sleep()
        publisher.wake()
        until(lambda: publisher.status().unavailable is None)
        assert publisher.verify(store.load("step 11/../x")) == []


@pytest.mark.parametrize("server", ["tp2", "dp2"], indirect=True)
def test_a_pull_takes_deltas_and_refuses_damaged_ones(server, b, tmp_path):
    store, first = Store(tmp_path), b.tensors
    second = stepped(first, 1)
    store.publish(first, version="1")
    store.publish(second, version="2")
    flip_a_bit(add(store, tmp_path, stepped(second, 2), "3"))

    with server.publisher() as publisher:
        whole, delta = publisher.pull("1", str(tmp_path)), publisher.pull("2", str(tmp_path))
        assert (whole.delta, delta.delta) == (False, True)
        assert delta.bytes_sent < whole.bytes_sent / 10
        for label in ("3", "4"):
            with pytest.raises(UpdateRefused, match=f'{label}.*Version "2" is still being served'):
                publisher.pull(label, str(tmp_path))
        assert publisher.verify(second) == []
