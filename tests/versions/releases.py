"""Installs SGLang's releases beside the one in this environment, whose torch they all run on."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

FOLDER = Path(sys.prefix) / "sglang"
# What a release needs that the environment does not have. 0.5.15 does not import with a newer transformers.
ALSO = {"0.5.15.post1": ["transformers==5.12.1", "tokenizers==0.22.2"], "1.0.1": ["meteorjson>=3.13.0,<4"]}


def install(release):
    """The folder to put first on PYTHONPATH to get this release. It is downloaded once."""
    installed = importlib.metadata.distribution("sglang")
    if release == installed.version:
        return Path(installed.locate_file(""))
    FOLDER.mkdir(exist_ok=True)
    folder, done = FOLDER / release, FOLDER / f"{release}.done"
    with FileLock(FOLDER / f"{release}.lock", timeout=900):
        if not done.exists():
            # Only the few modules that a server imports are compiled, at its first start.
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--upgrade"]
            subprocess.run([*pip, "--target", folder, f"sglang=={release}", *ALSO.get(release, [])], check=True)
            done.touch()
    return folder


def search_path(release):
    """For PYTHONPATH. It is empty for the environment's own release, so that the standard library stays first."""
    folder = install(release)
    return str(folder) if folder.parent == FOLDER else ""
