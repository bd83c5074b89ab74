"""ServerProcess, with a stand-in for SGLang that starts in milliseconds. The real one runs under tests/server."""

import os
import signal
import socket
import subprocess
import sys
import time

import httpx
import psutil
import pytest

from liveweights.adapters.process import ServerProcess
from liveweights.errors import ServerUnavailable

STAND_IN = """
import http.server, json, os, subprocess, sys

if "--crash" in sys.argv:
    sys.exit("no such model")
subprocess.Popen(["sleep", "600"])


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(503 if "--never-ready" in sys.argv else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"argv": sys.argv, "env": dict(os.environ)}).encode())


http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""

# Starts its server from a thread that then ends, and leaves a forked copy of itself behind.
OWNER = """
import os, sys, time
from concurrent.futures import ThreadPoolExecutor
from liveweights.adapters.process import ServerProcess

sys.executable = sys.argv[1]
with ThreadPoolExecutor() as pool:
    server = pool.submit(ServerProcess, "model", log_path=sys.argv[2]).result()
server.wait_ready(60)
if os.fork():
    print(*server.pids(), flush=True)
sys.stdin.read()
"""

PYTHON = sys.executable


@pytest.fixture(autouse=True)
def stand_in(tmp_path, monkeypatch):
    path = tmp_path / "python"
    path.write_text(f"#!{PYTHON}\n{STAND_IN}")
    path.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(path))
    return path


def running(pids):
    processes = psutil.process_iter(["status"])
    return [p.pid for p in processes if p.pid in pids and p.info["status"] != psutil.STATUS_ZOMBIE]


def test_the_server_gets_its_flags_and_none_of_a_trainers_launcher_variables(monkeypatch):
    launcher = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"}
    for name in [*launcher, "INHERITED"]:
        monkeypatch.setenv(name, "1")
    with ServerProcess("a model; $HOME", "--tp", 2, env={"ADDED": "1"}) as server:
        seen = httpx.get(server.url, trust_env=False).json()
        assert os.getpgid(server.pid) == server.pid
    assert seen["argv"][4:8] == ["--model-path", "a model; $HOME", "--tp", "2"]
    assert not launcher & seen["env"].keys()
    assert {"INHERITED": "1", "ADDED": "1", "SGLANG_HOST_IP": "127.0.0.1"}.items() <= seen["env"].items()


def test_stop_ends_the_whole_tree_and_frees_the_port():
    with ServerProcess("model") as server:
        pids = server.pids()
        assert len(running(pids)) == 2
    assert not server.alive
    assert running(pids) == server.pids() == []
    server.stop()
    with ServerProcess("model", port=server.port) as successor:
        assert successor.url == server.url


def test_a_crash_is_reported_with_the_log():
    with (
        pytest.raises(ServerUnavailable, match=r"(?s)ended with status 1.*no such model"),
        ServerProcess("model", "--crash"),
    ):
        pass


def test_a_server_that_is_never_ready_is_given_up_on_and_stopped():
    server = ServerProcess("model", "--never-ready", timeout=0.5)
    with pytest.raises(ServerUnavailable, match=r"not ready after 0\.5 s"), server:
        pass
    assert not server.alive


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(ServerUnavailable, match="in use"):
        ServerProcess("model", port=other.getsockname()[1])


def test_the_server_ends_when_its_owner_is_killed(stand_in, tmp_path):
    command = [PYTHON, "-c", OWNER, stand_in, tmp_path / "log"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        pids = [int(pid) for pid in owner.stdout.readline().split()]
        assert len(running(pids)) == 2
        owner.send_signal(signal.SIGKILL)
        deadline = time.monotonic() + 30
        while running(pids) and time.monotonic() < deadline:
            time.sleep(0.02)
        assert running(pids) == []
