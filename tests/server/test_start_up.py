"""A server that the plugin cannot serve stops, and says why."""

import pytest

from liveweights.errors import ServerUnavailable
from liveweights.server import register, support
from tests.server.harness import Server, run_with_sglang


def test_another_version_of_sglang(monkeypatch):
    monkeypatch.setattr(support, "version", lambda package: "0.5.24")
    with pytest.raises(SystemExit, match=r"needs SGLang 0\.5\.23, and 0\.5\.24 is installed"):
        register()


def test_an_unsupported_mode(a):
    refused = pytest.raises(ServerUnavailable, match="does not support --tokenizer-worker-num")
    with refused, Server(a, "--tokenizer-worker-num=2"):
        pass


WITHOUT_A_TARGET = """
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.plugins import load_plugins

del Scheduler.maybe_sleep_on_idle
load_plugins()
"""


def test_a_hook_that_does_not_land():
    result = run_with_sglang("-c", WITHOUT_A_TARGET)
    assert result.returncode == 1
    assert "this SGLang has no sglang.srt.managers.scheduler.Scheduler.maybe_sleep_on_idle" in result.stdout
