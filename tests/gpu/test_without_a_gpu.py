"""What a CPU can show of the device's kernels: that they compile for an H100, and what they compute."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmark import gpu_check
from tests.gpu.places import INTERPRETED

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(INTERPRETED, reason="Triton's interpreter is on in this process.")
ROOT = Path(__file__).parents[2]


def run(*arguments, **environment):
    options = {"cwd": ROOT, "env": os.environ | environment, "capture_output": True, "text": True, "timeout": 550}
    return subprocess.run([sys.executable, "-m", *arguments], **options)


@pytest.mark.parametrize("mode", ["SCAN", "COUNT", "COLLECT", "SWAP", None], ids=lambda mode: mode or "exchange")
def test_the_kernels_compile_for_sm_90_and_move_16_bytes_at_a_time(mode):
    from triton.backends.compiler import GPUTarget

    from liveweights.core import device_kernels

    kernel = device_kernels.walk if mode else device_kernels.exchange
    types = {"count": "i32", "coefficients": "*i32", "MODE": "constexpr"}
    signature = {name: types.get(name, "*i64") for name in kernel.arg_names}
    # As a launch finds them: torch's allocations are aligned.
    aligned = {(index,): [["tt.divisibility", 16]] for index, each in enumerate(signature.values()) if "*" in each}
    constants = {"MODE": getattr(device_kernels, mode).value} if mode else {}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    binary = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": device_kernels.WARPS})
    assert binary.asm["cubin"] and ".target sm_90" in binary.asm["ptx"]
    assert mode is None or "ld.global.v4.b32" in binary.asm["ptx"]
    assert mode not in ("SCAN", "SWAP") or "st.global.v4.b32" in binary.asm["ptx"]


def test_the_kernels_equal_the_cpus_under_the_interpreter():
    """In a process of its own, since Triton reads the variable as it is imported."""
    done = run("pytest", "-q", "-p", "no:cacheprovider", "tests/gpu/test_kernels.py", TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stdout[-8000:]
    assert " passed, 1 skipped" in done.stdout or torch.cuda.is_available()


@pytest.mark.skipif(torch.cuda.is_available(), reason="There is a CUDA device.")
def test_the_gpu_check_fails_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match="There is no CUDA device"):
        gpu_check.main()
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("program", "seconds", "words"),
    [("print('| a | b |'); exit(3)", 60, "failed with exit status 3"), ("import time; time.sleep(60)", 0.1, "stopped")],
)
def test_a_step_that_fails_or_hangs_fails_the_report(program, seconds, words, tmp_path):
    step = gpu_check.run([sys.executable, "-c", program], seconds, dict(os.environ), tmp_path / "log")
    report = gpu_check.report([], gpu_check.Step(True, "passed", ""), step)
    assert "check: FAILED" in report and words in report and step.output in report


@pytest.mark.slow
def test_the_gpu_check_runs_on_the_cpu(tmp_path):
    done = run("benchmark.gpu_check", "--cpu", "--out", str(tmp_path))
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr
    report = (tmp_path / "report.md").read_text()
    assert "says nothing about a GPU" in report and "| Cast, send and stage by CUDA IPC |" in report
