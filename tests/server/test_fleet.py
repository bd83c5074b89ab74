"""Real servers of differing shapes, as one fleet."""

import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch

from liveweights import Publisher, Status, UpdateRefused
from liveweights.trainer.client import Server
from liveweights.trainer.decision import Rolling
from tests.server.harness import NORM
from tests.trainer.tools import nbytes, stepped

# These servers drop a vote after `harness.TIMEOUT` seconds, unless it is renewed, four times in this span.
PATIENCE = 20


class Remote(Server):
    """Seems to be on another node."""

    def call(self, path, body, reply, timeout=None):
        answer = super().call(path, body, reply, timeout)
        return msgspec.structs.replace(answer, host="elsewhere") if isinstance(answer, Status) else answer


@pytest.fixture
def servers(tp1, tp2, dp2):
    return [tp1, tp2, dp2]


@pytest.mark.parametrize("channel", ["shm", "broadcast", "relay"])
def test_whole_weights_then_deltas_with_one_server_on_another_base(servers, b, c, channel):
    urls = [Remote(server.url) if channel == "relay" else server.url for server in servers]
    with Publisher(urls, "auto" if channel == "relay" else channel, delta=True, patience=PATIENCE) as publisher:
        receipt = publisher.publish(weights := b.tensors, b.label)
        assert receipt.bytes_sent < 1.2 * nbytes(weights)
        assert {status.digest for status in publisher.statuses().values()} == {receipt.digest}
        for server in servers:
            server.assert_serves(b)

        receipt = publisher.publish(weights := stepped(weights, 1), "step 1")
        assert receipt.delta and receipt.bytes_sent < nbytes(weights) / 20
        servers[1].publish(c)
        receipt = publisher.publish(weights := stepped(weights, 2), "step 2")
        assert (receipt.delta, receipt.caught_up, receipt.failed) == (True, [servers[1].url], {})
        assert publisher.verify(weights) == []


def test_a_refusal_a_failed_check_a_rollback_and_a_sleep(servers, a, b):
    with Publisher([server.url for server in servers], patience=PATIENCE) as publisher:
        with pytest.raises(UpdateRefused, match="NaN"):
            publisher.publish(b.tensors | {NORM: b.tensors[NORM] * torch.nan})
        before = servers[0].output()
        with pytest.raises(UpdateRefused, match="failed its check"):
            publisher.publish(b.tensors, "b", rolling=Rolling(2, lambda urls: servers[0].output() == before))
        assert publisher.publish_async(b.model(), "b", rolling=Rolling()).result().failed == {}
        assert publisher.rollback().version == "a"
        for server in servers:
            server.assert_serves(a)

        publisher.sleep()
        assert {status.weights for status in publisher.statuses().values()} == {"released"}
        publisher.wake()
        publisher.publish(b.tensors, "b")
    for server in servers:
        server.assert_serves(b)


def test_status_says_in_one_line_that_the_key_is_wrong(guarded):
    command = [Path(sys.executable).with_name("liveweights"), "status", f"--url={guarded.url}", "--timeout=30"]
    result = subprocess.run([*command, "--api-key=wrong"], capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "") and f"{guarded.url} rejects the key" in line
    assert guarded.status()["digest"] in subprocess.check_output([*command, f"--api-key={guarded.key}"], text=True)
