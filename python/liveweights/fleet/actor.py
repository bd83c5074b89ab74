"""The Ray actor. It owns one server, which ends with it however it ends."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import httpx
import ray

from liveweights.adapters.process import ServerProcess

Launch = Callable[..., ServerProcess]
"""Starts a server that listens on the keyword argument `host`."""

_POLL_SECONDS = 0.1
_PROBE_SECONDS = 2.0


class Place(NamedTuple):
    """Where a server runs."""

    url: str
    node: str
    actor_pid: int
    server_pid: int
    log_path: str


class ServerActor:
    """Owns one server process, on a Ray worker. `watch` takes one of its two threads while the server lives."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._server: ServerProcess | None = None
        self._lock = threading.Lock()

    def start(self) -> Place:
        """Start a server in place of any earlier one, and return once it is ready."""
        self.stop()
        self._server = server = self._launch(host=ray.util.get_node_ip_address())
        try:
            server.wait_ready()
        except BaseException:
            self.stop()
            raise
        node = ray.get_runtime_context().get_node_id()
        return Place(server.url, node, os.getpid(), server.pid, str(server.log_path))

    def watch(self, silence: float) -> str:
        """Return the reason once the server has ended, or has not answered for `silence` seconds."""
        if (server := self._server) is None:
            return "Its actor was restarted."
        heard = asked = time.monotonic()
        with httpx.Client(timeout=_PROBE_SECONDS, trust_env=False, verify=False) as client:
            while server.alive:
                if time.monotonic() - asked > _PROBE_SECONDS:
                    # Any answer will do: a sleeping server is not a dead one.
                    with contextlib.suppress(httpx.TransportError):
                        client.get(f"{server.url}/ready")
                        heard = time.monotonic()
                    asked = time.monotonic()
                    if asked - heard > silence:
                        return f"The server did not answer for {silence:g} seconds."
                time.sleep(_POLL_SECONDS)
        return "The server ended. Its log ends:\n" + "\n".join(server.log().splitlines()[-10:])

    def stop(self) -> None:
        with self._lock:
            if self._server is not None:
                self._server.stop()
                self._server = None
