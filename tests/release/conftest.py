"""The released source, taken from git, and servers of either age."""

import importlib.metadata
import io
import subprocess
import tarfile
import tomllib
from types import SimpleNamespace

import pytest

from tests.server.harness import ROOT, Server, Version, python_path, run_with_sglang

RELEASE = "cac976d"

# An editable install of today's code may have put itself before PYTHONPATH.
COME_FIRST = "import os, sys\nsys.path.insert(0, os.path.dirname(__file__))\n"


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """`root` is its checkout, and `env` makes a process import it, entry points included, in place of today's code."""
    root = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode and (ROOT / ".git/shallow").exists():
        pytest.skip(f"These tests need the commit {RELEASE}. Run `git fetch --unshallow`.")
    assert archive.returncode == 0, archive.stderr
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(root)

    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    if project["optional-dependencies"]["sglang"] != [f"sglang=={importlib.metadata.version('sglang')}"]:
        pytest.skip("The release does not run on this version of SGLang.")
    metadata = root / f"python/liveweights-{project['version']}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: liveweights\nVersion: {project['version']}\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()), sep="\n", file=file)
    (root / "python/sitecustomize.py").write_text(COME_FIRST)

    env = {"PYTHONPATH": python_path(root / "python")}
    assert str(root) in run_with_sglang("-c", "import liveweights; print(liveweights.__file__)", env=env).stdout
    return SimpleNamespace(root=root, env=env)


@pytest.fixture(scope="session")
def environments(released):
    return {"released": released.env, "today": {}}


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return [Version(folder / label, "llama", seed) for seed, label in enumerate("ab")]


@pytest.fixture(scope="session")
def released_store(released, checkpoints, tmp_path_factory):
    """Written by the release. It holds "b", and then "a"."""
    folder = tmp_path_factory.mktemp("store")
    program = (
        "import sys, liveweights\nfor path in sys.argv[2:]: liveweights.Store(sys.argv[1]).publish(path, path[-1])"
    )
    result = run_with_sglang("-c", program, folder, *(each.path for each in checkpoints[::-1]), env=released.env)
    assert result.returncode == 0, result.stdout
    return str(folder)


@pytest.fixture(scope="module")
def start(environments, checkpoints):
    """Start a server of the age "released" or "today" on "a"."""

    def start(age, *flags, **settings):
        return Server(checkpoints[0], *flags, env=environments[age] | settings)

    return start
