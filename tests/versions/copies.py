"""Copies of the installed SGLang with something changed, as a fork or a later release would be.

As a program, it imports the SGLang on its path once, and then runs each given piece of code in a fork of its own.
"""

import contextlib
import gc
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace


def copy_of_sglang(folder, version, edits):
    """A folder for PYTHONPATH. `edits` has `(old, new)` by file below `sglang/srt`. The other files are links."""
    original = importlib.metadata.distribution("sglang").locate_file("sglang")
    shutil.copytree(original, folder / "sglang", copy_function=os.symlink)
    for name, (old, new) in edits.items():
        file = folder / "sglang/srt" / name
        source = file.read_text()
        assert old in source, name
        file.unlink()
        file.write_text(source.replace(old, new))
    (folder / f"sglang-{version}.dist-info").mkdir()
    (folder / f"sglang-{version}.dist-info/METADATA").write_text(f"Name: sglang\nVersion: {version}\n")
    return folder


def run_each(folder, programs):
    """By name, the `status` and `output` of each program, with the SGLang in this folder."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("LIVEWEIGHTS_", "SGLANG_"))}
    env |= {"PYTHONPATH": str(folder), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", __file__, json.dumps(programs)]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr[-5000:]
    outcomes = json.loads(result.stdout.splitlines()[-1])
    return {name: SimpleNamespace(**each, on_import=result.stderr) for name, each in outcomes.items()}


def _in_a_fork(code):
    with tempfile.NamedTemporaryFile("r") as output:
        if not (child := os.fork()):
            os.dup2(os.open(output.name, os.O_WRONLY), 1)
            os.dup2(1, 2)
            status = 1
            try:
                exec(code, {})
                status = 0
            except SystemExit as error:
                status = int(bool(error.code))
                print(error)
            except BaseException:
                traceback.print_exc()
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            os._exit(status)
        return {"status": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), "output": Path(output.name).read_text()}


if __name__ == "__main__":
    gc.disable()
    importlib.import_module("sglang.srt.entrypoints.http_server")
    print(json.dumps({name: _in_a_fork(code) for name, code in json.loads(sys.argv[1]).items()}), flush=True)
    os._exit(0)
