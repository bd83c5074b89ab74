from types import SimpleNamespace

import psutil
import pytest

from liveweights.worker.host_memory import available_bytes

V2 = {"memory.max": 500, "memory.current": 450, "memory.stat": "anon 300\nactive_file 100\ninactive_file 20"}
V1 = {"memory.limit_in_bytes": 500, "memory.usage_in_bytes": 450, "memory.stat": "rss 9\ntotal_inactive_file 30"}


@pytest.mark.parametrize(
    ("membership", "folders", "expected"),
    [
        ("0::/", {"": V2}, 170),
        ("0::/pod/own", {"pod": V2, "pod/own": V2 | {"memory.max": "max"}}, 170),
        ("0::/pod/own", {"pod": V2, "pod/own": V2 | {"memory.max": 400}}, 70),
        ("5:cpu,memory:/docker/id\n0::/", {"memory": V1}, 80),
        ("4:memory:/", {"memory": V1 | {"memory.limit_in_bytes": 2**63 - 4096}}, 1000),
        ("0::/", {"": V2 | {"memory.current": 900}}, 0),
        ("", {}, 1000),
    ],
    ids=["own", "a parent's", "the least", "version 1", "no limit", "over it", "no cgroups"],
)
def test_a_containers_limit_counts_and_its_page_cache_does_not(membership, folders, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    files = {f"sys/fs/cgroup/{folder}/{name}": text for folder, each in folders.items() for name, text in each.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n".lstrip())
    assert available_bytes(tmp_path) == expected
