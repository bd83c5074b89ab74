"""A server that the plugin cannot serve stops, and says why."""

import pytest

from liveweights.errors import ServerUnavailable
from tests.server.harness import Server, run_with_sglang

ANOTHER_VERSION = """
from sglang.srt.entrypoints.engine import Engine
from liveweights.server import register, support

support.sglang_version = lambda: "0.5.24"
register()
assert Engine.publish_weights
"""


def test_another_version_of_sglang():
    result = run_with_sglang("-c", ANOTHER_VERSION)
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("liveweights is untested with SGLang 0.5.24") == 1


def test_another_plugin_in_the_list_is_no_reason_to_serve_stock(a):
    refused = pytest.raises(ServerUnavailable, match="SGLANG_PLUGINS does not name it")
    with refused, Server(a, env={"SGLANG_PLUGINS": "another"}):
        pass


def test_an_unsupported_mode(a):
    refused = pytest.raises(ServerUnavailable, match="does not support --tokenizer-worker-num")
    with refused, Server(a, "--tokenizer-worker-num=2"):
        pass


def test_continuous_polling_is_turned_off_and_the_server_starts(a):
    variable = "SGLANG_ENABLE_DISAGG_PREFILL_CONTINUOUS_INPUT_POLLING"
    with Server(a, env={variable: "1"}) as server:
        assert f"liveweights turns {variable} off" in server.process.log()
        server.assert_serves(a)


WITHOUT_A_TARGET = """
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.plugins import load_plugins

del Scheduler.maybe_sleep_on_idle
load_plugins()
"""


def test_a_hook_that_does_not_land():
    result = run_with_sglang("-c", WITHOUT_A_TARGET, env={"SGLANG_PLUGINS": "liveweights,liveweights_cpu"})
    assert result.returncode == 1
    assert "sglang.srt.managers.scheduler.Scheduler.maybe_sleep_on_idle is missing" in result.stdout
