"""The Ray that a fleet starts by default stays on loopback, and leaves the user's process as it was."""

import contextlib
import ipaddress
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import ray
from ray._common.usage import usage_lib
from ray._private import ray_constants

from liveweights import UpdateRefused
from liveweights.fleet import Fleet, Loopback
from tests.fleet.launch import Toy
from tests.fleet.tools import ask, token, until


def test_ray_is_not_imported_until_it_is_asked_for():
    code = "import sys, liveweights, liveweights.fleet; sys.exit('ray' in sys.modules or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_rays_own_code_obeys_the_settings_and_they_are_undone(monkeypatch):
    asked = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: asked.append("metadata"))
    monkeypatch.setattr(ray._private.services, "node_ip_address_from_perspective", asked.append)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    before, cache = dict(os.environ), (Path.home() / ".cache").resolve()
    with Loopback() as loopback, pytest.raises(KeyError), loopback.applied():
        usage_lib.get_cluster_config_to_report(os.path.expanduser("~/ray_bootstrap_config.yaml"))
        assert ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback
        assert not usage_lib.usage_stats_enabled()
        assert usage_lib._usage_stats_report_url().startswith("http://127.0.0.1:")
        assert (Path.home() / ".cache").resolve() == cache
        home = Path.home()
        raise KeyError
    assert asked == []
    assert dict(os.environ) == before and ray_constants.ENABLE_RAY_CLUSTER
    assert cache.is_dir() and not home.exists()


def test_fleets_share_a_local_ray_and_the_last_one_ends_it(hatchery):
    home, me = os.environ["HOME"], psutil.Process()
    others = set(me.children())
    options = {"launch": Toy, "resources": {"CPU": 0.25}}
    with Fleet(hatchery.path, size=0, **options) as first, Fleet(hatchery.path, **options) as second:
        assert os.environ["HOME"] == home
        first.close()
        assert ask(second) == ("default", token(0))
        with pytest.raises(UpdateRefused, match="4096 servers need 1024 CPU"):
            second.scale(4096)
        rays = [each for child in set(me.children()) - others for each in (child, *child.children(recursive=True))]
        addresses = set()
        for process in rays:
            with contextlib.suppress(psutil.NoSuchProcess):
                addresses |= {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
        assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not ray.is_initialized()
    until(lambda: not any(map(_is_running, rays)))


def _is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
