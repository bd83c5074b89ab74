"""Connecting to Ray, and starting a local one that contacts nothing outside this machine."""

import contextlib
import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import ray
from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

_CLUSTER_CONFIG = "ray_bootstrap_config.yaml"


class Loopback:
    """The settings that keep Ray on this machine. Start nodes under `applied()`, and close this once they have ended.

    Unless its home holds a cluster's configuration, Ray asks the clouds' metadata services where it runs, even with
    usage statistics off. So it gets a home with an empty one, and with links to all that is in the user's:
    Ray's token, the hub's cache, credentials and packages stay where they are.
    """

    def __init__(self) -> None:
        self._home = tempfile.TemporaryDirectory(prefix="liveweights-ray-")
        private, real = Path(self._home.name), Path.home()
        # As `ray.init` would, but in the real home: this process keeps the token for longer than the private one lasts.
        ensure_token_if_auth_enabled()
        # So that downloads last too. The user's home may be read-only.
        with contextlib.suppress(OSError):
            (real / ".cache").mkdir(exist_ok=True)
        for entry in real.glob("*"):
            if entry.name != _CLUSTER_CONFIG:
                (private / entry.name).symlink_to(entry)
        (private / _CLUSTER_CONFIG).write_text("{}\n")
        # Some ways of starting Ray post one report even with statistics off. This port is ours, and refuses it.
        self._nowhere = socket.socket()
        self._nowhere.bind(("127.0.0.1", 0))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Ray's processes inherit the settings. This process has them only inside the block."""
        settings = {
            "HOME": self._home.name,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{self._nowhere.getsockname()[1]}/",
            # Otherwise Ray takes the address that leads to a public DNS server, and listens there.
            ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        }
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        # This process read the last one when it imported Ray, which the user's own code may have done.
        was_cluster, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
        try:
            yield
        finally:
            ray_constants.ENABLE_RAY_CLUSTER = was_cluster
            os.environ.update(before)
            for name in settings.keys() - before.keys():
                del os.environ[name]

    def close(self) -> None:
        self._nowhere.close()
        self._home.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@contextlib.contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    """Run a Ray on loopback for as long as the block lasts. `options` are those of `ray.init`."""
    with Loopback() as loopback:
        try:
            with loopback.applied():
                # Servers would inherit the low priority that Ray gives its workers.
                defaults = {"include_dashboard": False, "_system_config": {"worker_niceness": 0}}
                ray.init("local", **defaults | options)
            yield
        finally:
            ray.shutdown()


class _Connection:
    """Owns this process's connection to Ray if a fleet made it, and ends it with the last fleet. For any thread."""

    def __init__(self) -> None:
        self._lock, self._users, self._ours = threading.Lock(), 0, contextlib.ExitStack()
        self._is_local = False

    @contextlib.contextmanager
    def __call__(self, address: str | None) -> Iterator[bool]:
        """Gives whether this is a local Ray of ours, which no node will join."""
        with self._lock:
            if not ray.is_initialized():
                address = address or os.environ.get("RAY_ADDRESS") or "local"
                self._ours.enter_context(local_ray() if address == "local" else ray.init(address))
                self._is_local = address == "local"
            self._users += 1
        try:
            yield self._is_local
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._is_local = False
                    self._ours.close()


connected = _Connection()
