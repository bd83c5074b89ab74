"""How much host memory a process can still take. SGLang has such a function only from 0.5.21 on."""

from collections.abc import Iterator
from pathlib import Path

import psutil

# By the controller that /proc/self/cgroup names, which is none in version 2: its folder, limit, usage and page cache.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def available_bytes(root: Path = Path("/")) -> int:
    """The least that the machine or any cgroup around this process has left. A container's limit is a cgroup's."""
    return max(0, min([int(psutil.virtual_memory().available), *_left_in_cgroups(root)]))


def _left_in_cgroups(root: Path) -> Iterator[int]:
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        for controller in _VERSIONS.keys() & controllers.split(","):
            mount, limit, usage, cache = _VERSIONS[controller]
            # A container may see the host's path for its cgroup, while that cgroup is mounted at the top.
            for group in (own := Path(path.lstrip("/")), *own.parents):
                folder = root / "sys/fs/cgroup" / mount / group
                if (most := _text(folder / limit)).isdigit() and (used := _text(folder / usage)).isdigit():
                    counts = (entry.split() for entry in _text(folder / "memory.stat").splitlines())
                    # The checkpoint that was just read fills the page cache, which the kernel gives up when asked.
                    yield int(most) - int(used) + sum(int(count) for name, count in counts if name in cache)


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
