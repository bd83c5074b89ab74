"""The command line, against a real server."""

import json
import socket
import sys
from unittest.mock import ANY

import pytest

from liveweights.cli import main
from liveweights.server import launch
from liveweights.settings import Settings
from tests.server.harness import NORM


@pytest.fixture
def run(monkeypatch, capsys):
    """Returns the exit status or message, and what was printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["liveweights", *arguments])
        with pytest.raises(SystemExit) as exit:
            main()
        printed = capsys.readouterr()
        return (printed.err.strip() or exit.value.code) if exit.value.code else 0, printed.out

    return run


def test_a_day_at_the_command_line(run, monkeypatch, guarded, a, b):
    monkeypatch.setenv("LIVEWEIGHTS_URL", guarded.url.removeprefix("http://") + "/v1/")
    monkeypatch.setenv("LIVEWEIGHTS_API_KEY", guarded.key)

    code, printed = run("verify", b.path)
    assert (code, NORM in printed) == (1, True)
    assert run("check", b.path) == (0, ANY) and guarded.status()["version"] == "a"
    code, printed = run("check", b.path, "--role=draft")
    assert (code, "no model in the role" in printed) == (1, True)
    code, printed = run("push", b.path)
    assert (code, 'Serving version "b"' in printed) == (0, True)
    assert run("verify", b.path)[0] == 0
    assert guarded.status()["digest"][:8] in run("status")[1]
    assert 'Serving version "a"' in run("rollback")[1]
    assert "nothing to roll back" in run("rollback")[0]
    commit, rollback, refusal = run("history", "--last=3")[1].splitlines()
    assert "commit: version 'b'" in commit and "rollback: version 'a'" in rollback and "refusal (rollback)" in refusal
    assert json.loads(run("history", "--last=1", "--json")[1])["error"] == "rollback"

    assert "Released: weights, kv_cache" in run("sleep", "--keep-weights")[1]
    assert "wake" in run("push", b.path)[0]
    assert "Resumed: weights" in run("wake")[1]
    guarded.assert_serves(a)


def test_serve_passes_sglang_its_flags(run, monkeypatch):
    seen = []
    monkeypatch.setenv("LIVEWEIGHTS_FOLLOW", "")
    monkeypatch.setattr(launch, "serve", lambda flags: seen.append((flags, Settings.from_environment().follow)))
    assert run("serve", "--model-path", "a b", "--follow", "runs/policy", "--tp-size=2")[0] == 0
    assert seen == [(["--model-path", "a b", "--tp-size=2"], "runs/policy")]


@pytest.mark.parametrize("command", ["push", "verify", "status", "history", "rollback", "sleep", "wake"])
def test_a_wrong_key_or_an_absent_server_is_one_line(run, guarded, b, command):
    arguments = [command, b.path] if command in ("push", "verify") else [command]
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for url, cause in ((guarded.url, "rejects the key"), (f"127.0.0.1:{unused.getsockname()[1]}", "Cannot reach")):
            message, _ = run(*arguments, "--url", url, "--api-key", "wrong")
            assert cause in message
            assert "\n" not in message
