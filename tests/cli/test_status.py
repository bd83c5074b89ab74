"""`liveweights status`."""

import json
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from liveweights.cli.commands import app
from tests import toy


def status(servers, *flags):
    return CliRunner().invoke(app, ["status", "--timeout=30", *(f"--url={server.url}" for server in servers), *flags])


def test_the_table_says_who_serves_what(start, connect):
    servers = start(4)
    receipt = connect(servers[:2]).publish(toy.weights(1), "[red]7\n\x1b[2J")
    connect(servers[1:2]).sleep(["kv_cache"])
    servers[3].stop()
    result = status(servers)
    head, level, asleep, fresh, dead = result.stdout.splitlines()
    assert head.split() == ["server", "version", "digest", "memory", "last", "pause", "lag", "update"]
    assert level.split()[1:4] == [r"[red]7\n\x1b[2J", receipt.digest, "ready"] and " ms " in level and "level" in level
    assert "released: kv_cache" in asleep
    assert "default" in fresh and "differs" in fresh
    assert "no answer" in dead
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"liveweights: Cannot reach {servers[3].url}")
    assert status(servers[3:]).stdout == ""

    found = json.loads(status(servers, "--json").stdout)
    assert found[servers[0].url]["digest"] == receipt.digest and found[servers[3].url]["kind"] == "unavailable"
    assert status(servers[:3]).exit_code == 0


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_watch_follows_an_update_and_outlives_a_server(start, connect, flags):
    (server,) = start()
    command = ["status", f"--url={server.url}", "--watch", "--interval=0.05", "--timeout=30", *flags]
    # Where the tests run in the background, SIGINT is inherited as ignored.
    program = "import signal as s, liveweights.cli as c; s.signal(s.SIGINT, s.default_int_handler); c.main()"
    with subprocess.Popen([sys.executable, "-c", program, *command], stdout=subprocess.PIPE, text=True) as watch:
        try:
            assert any("default" in line for line in watch.stdout)
            digest = connect([server]).publish(toy.weights(1), "next").digest
            assert any(digest in line for line in watch.stdout)
            server.stop()
            assert any("Cannot reach" in line for line in watch.stdout)
            watch.send_signal(signal.SIGINT)
            watch.communicate(timeout=60)
            assert watch.returncode == 0
        finally:
            watch.kill()
