"""An SGLang server as a child process that never outlives its owner."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Self

import httpx
import psutil

from liveweights.errors import ServerUnavailable
from liveweights.transport.ports import reserve_port

HOST = "127.0.0.1"
STOP_SECONDS = 30.0
TAIL_LINES = 40

# A server that inherited these from a trainer would try to join the trainer's process group.
_LAUNCHER_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "LOCAL_SIZE", "NODE_RANK")
_LAUNCHER_PREFIXES = ("MASTER_", "GROUP_", "ROLE_", "CROSS_", "TORCHELASTIC_", "OMPI_", "PMI_", "PMIX_")

# Write ends of the guards' pipes. A forked copy of the owner, such as a data loader, must not hold them open.
_lifelines: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()
os.register_at_fork(after_in_child=lambda: [lifeline.close() for lifeline in _lifelines])


class ServerProcess:
    """Owns a server's processes. It starts them on a free port and returns at once, so several can load together.

    `flags` are SGLang's, `env` is added to this process's environment, and `timeout` bounds start-up in seconds.
    With no `log_path`, the log is a temporary file that lasts as long as this object. `host` is the IPv4 address
    or the name that the server listens on and that `url` holds; any but loopback opens it to other machines.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *flags: str | int | float | os.PathLike[str],
        env: Mapping[str, str] | None = None,
        host: str = HOST,
        port: int | None = None,
        log_path: str | os.PathLike[str] | None = None,
        timeout: float = 600.0,
    ) -> None:
        self._reservation = reserve_port(host, port or 0)
        self.port: int = self._reservation.getsockname()[1]
        self.url = f"http://{host}:{self.port}"
        self._timeout = timeout
        if log_path is None:
            descriptor, log_path = tempfile.mkstemp(prefix="liveweights-server-", suffix=".log")
            os.close(descriptor)
            weakref.finalize(self, _remove_log, Path(log_path), os.getpid())
        self.log_path = Path(log_path)

        arguments = ["--model-path", model_path, *flags, "--host", host, "--port", self.port]
        with self.log_path.open("wb") as log:
            self._server = subprocess.Popen(
                [sys.executable, "-u", "-m", "liveweights.server.launch", *map(str, arguments)],
                env={**_inherited_environment(), "SGLANG_HOST_IP": host, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        self.pid = self._server.pid
        # However the owner ends, this pipe closes and the guard kills the server's group, which it has joined.
        # It is a process of its own so that it also works when the server hangs.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", "read line; kill -s KILL 0"], stdin=subprocess.PIPE, process_group=self.pid
        )
        assert self._guard.stdin is not None
        self._lifeline = self._guard.stdin
        _lifelines.add(self._lifeline)

    @property
    def alive(self) -> bool:
        return self._server.poll() is None

    def log(self) -> str:
        """All that the server's processes have printed so far."""
        return self.log_path.read_text(errors="replace")

    def pids(self) -> list[int]:
        """The server and all its descendants, parents first. Empty once it has ended."""
        return [process.pid for process in self._tree()]

    def wait_ready(self, timeout: float | None = None) -> Self:
        """Return once the server takes requests. One that ends or takes too long is a `ServerUnavailable`."""
        timeout = self._timeout if timeout is None else timeout
        deadline = time.monotonic() + timeout
        with httpx.Client(timeout=min(timeout, 5.0), trust_env=False) as client:
            while self.alive:
                with contextlib.suppress(httpx.TransportError):
                    if client.get(f"{self.url}/ready").is_success:
                        return self
                if time.monotonic() > deadline:
                    raise self._unavailable(f"was not ready after {timeout:g} s")
                time.sleep(0.1)
        raise self._unavailable(f"ended with status {self._server.returncode}")

    def raise_if_ended(self, within: float = 0.0) -> None:
        """Raise a `ServerUnavailable` with the log if the server has ended, or does in `within` seconds."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            raise self._unavailable(f"ended with status {self._server.wait(within)}")

    def stop(self) -> None:
        """End the server's processes and wait for them. Calling it again does nothing."""
        # Children first: a scheduler that fails signals its parent, whoever has become that.
        tree = self._tree()
        for process in reversed(tree):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._lifeline.close()  # the guard ends whatever the walk missed
        self._guard.wait(STOP_SECONDS)
        self._server.wait(STOP_SECONDS)
        deadline = time.monotonic() + STOP_SECONDS
        while any(map(_running, tree)) and time.monotonic() < deadline:
            time.sleep(0.01)
        self._reservation.close()

    def __enter__(self) -> Self:
        try:
            return self.wait_ready()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def _tree(self) -> list[psutil.Process]:
        if not self.alive:  # its id may be another process's by now
            return []
        server = psutil.Process(self.pid)
        return [server, *server.children(recursive=True)]

    def _unavailable(self, what: str) -> ServerUnavailable:
        tail = "\n".join(self.log().splitlines()[-TAIL_LINES:])
        return ServerUnavailable(f"The server at {self.url} {what}. Its log ends:\n{tail}")


def _inherited_environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _LAUNCHER_NAMES and not name.startswith(_LAUNCHER_PREFIXES)
    }


def _running(process: psutil.Process) -> bool:
    """A zombie holds no memory, and a container's first process may never reap it."""
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _remove_log(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # not when a forked copy exits
        path.unlink(missing_ok=True)
