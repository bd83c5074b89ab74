"""Runs every `gpu` test and the device benchmark, and writes a report to paste into an issue.

    python3 -m benchmark.gpu_check [--cpu] [--out out/gpu-check]

This Python needs torch and Triton, and no SGLang. What else it lacks is installed under --out, and nowhere else.
`--cpu` runs the same tests and benchmark under Triton's interpreter at tiny sizes, which says nothing about a GPU.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import signal
import subprocess
import sys
import time
import tomllib
import venv
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TEST_TOOLS = ["hypothesis", "pytest", "pytest-timeout", "pyzmq"]
# With starting up, these stay under five minutes.
TEST_SECONDS, BENCHMARK_SECONDS = 170, 110
SHOWN_LINES = 150


class Step(NamedTuple):
    """What came of one command."""

    passed: bool
    summary: str
    output: str


def hardware(on_cpu: bool) -> list[str]:
    """Lines for the report. Exits if the check cannot run here."""
    if missing := [name for name in ("torch", "triton") if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} has no {' and no '.join(missing)}. Name another Python with PYTHON=.")
    import torch

    if not on_cpu and not torch.cuda.is_available():
        sys.exit(f"There is no CUDA device that torch {torch.__version__} can use, so nothing was checked.")
    devices = [] if on_cpu else map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    names = [f"{each.name} (sm_{each.major}{each.minor}, {each.total_memory >> 30} GiB)" for each in devices]
    driver = first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    return [
        f"- Devices: {', '.join(names) or 'none. This ran on the CPU, and says nothing about a GPU'}",
        f"- Driver {driver}, CUDA {torch.version.cuda}, torch {torch.__version__}, Triton {version_of('triton')}",
        f"- Python {platform.python_version()} on {platform.platform()}",
        f"- liveweights at commit {first_line('git', 'describe', '--always', '--dirty')}",
    ]


def first_line(*command: str) -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(command, cwd=ROOT, text=True, timeout=20, stderr=subprocess.DEVNULL).split("\n")[
            0
        ]
    return "unknown"


def version_of(requirement: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(re.split(r"[^\w.-]", requirement)[0])
    return None


def python_with(requirements: list[str], folder: Path) -> str:
    """This Python if it has them all, or else a virtual environment that adds the rest to its packages."""
    if not (missing := [each for each in requirements if not version_of(each)]):
        return sys.executable
    print(f"Installing {', '.join(missing)} into {folder}.", flush=True)
    builder = venv.EnvBuilder(symlinks=True, with_pip=not importlib.util.find_spec("pip"))
    builder.create(folder)
    context = builder.ensure_directories(folder)
    # --system-site-packages would not do, since torch is often in a virtual environment itself.
    inherited = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    (packages,) = folder.glob(f"lib/python{sys.version_info.major}.{sys.version_info.minor}*/site-packages")
    (packages / "inherited.pth").write_text("".join(f"import site; site.addsitedir({path!r})\n" for path in inherited))
    if subprocess.call([context.env_exe, "-m", "pip", "install", "--quiet", *missing], timeout=600):
        sys.exit("They could not be installed. Without a network, put their wheels in a folder and set PIP_FIND_LINKS.")
    return context.env_exe


def run(command: list[str], seconds: float, environment: dict[str, str], log: Path) -> Step:
    print(f"Running {' '.join(command[2:])}", flush=True)
    started = time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        summary = f"failed with exit status {process.returncode}" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        summary = "was stopped, unfinished,"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # With any trainer that it started.
    lines = log.read_text(errors="replace").replace(f"{ROOT}/", "").splitlines()
    summary = f"{summary} after {time.monotonic() - started:.0f} s"
    return Step(process.wait() == 0, summary, "\n".join(lines[-SHOWN_LINES:]))


def report(facts: list[str], tests: Step, benchmark: Step) -> str:
    lines = benchmark.output.splitlines()
    table, rest = ("\n".join(line for line in lines if line.startswith("|") == wanted) for wanted in (True, False))
    parts = [
        f"## liveweights GPU check: {'passed' if tests.passed and benchmark.passed else 'FAILED'}",
        "\n".join(facts),
        f"### The tests {tests.summary}",
        f"````\n{tests.output}\n````",
        f"### The benchmark {benchmark.summary}",
        table,
        rest and f"````\n{rest}\n````",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--out", type=Path, default=ROOT / "out/gpu-check")
    options = parser.parse_args()
    facts, out = hardware(options.cpu), options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    python = python_with(needed + TEST_TOOLS, out / "venv")
    path = os.pathsep.join(filter(None, [str(ROOT / "python"), str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": str(int(options.cpu)), "PYTHONUNBUFFERED": "1"}
    if options.cpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    pytest = [python, "-m", "pytest", "tests/gpu", "-q", "-rfEs", "--tb=short", *([] if options.cpu else ["-m", "gpu"])]
    sizes = ["--device", "cpu", "--hidden", "64", "--repeats", "1"] if options.cpu else []
    patience = 3 if options.cpu else 1  # The interpreter is slow.
    tests = run(pytest, patience * TEST_SECONDS, environment, out / "tests.log")
    benchmark = run(
        [python, "-m", "benchmark.cuda", *sizes], patience * BENCHMARK_SECONDS, environment, out / "benchmark.log"
    )
    (out / "report.md").write_text(text := report(facts, tests, benchmark))
    print(f"\n{text}\nThis is in {out / 'report.md'}, and the whole logs are beside it.")
    sys.exit(not (tests.passed and benchmark.passed))


if __name__ == "__main__":
    main()
