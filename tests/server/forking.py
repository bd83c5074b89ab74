"""Starts servers by forking a process that has already imported SGLang, which is nearly all of a tiny model's start.

Inside `with forked_starts():` a `ServerProcess` gets such a fork in place of a new interpreter. The fork then runs the
real launcher, which loads the plugin. `run_forked` does the same for any other program that needs SGLang.
This file is also the program of the preloaded process.
"""

import atexit
import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
from unittest import mock

LAUNCHER = "liveweights.server.launch"
# Imports read these, so each combination of their values has a preloaded process of its own.
READ_AT_IMPORT = ("PYTHON", "SGLANG_", "TRITON_", "TORCH", "OMP_", "HF_", "CUDA_", "NUMBA_")
READ_LATER = ("SGLANG_PLUGINS", "SGLANG_HOST_IP")
PRELOADED = (
    "sglang.launch_server",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.managers.tp_worker",
    "sglang.srt.models.registry",
    "numba",
)

_popen = subprocess.Popen
_parents = {}
_lock = threading.RLock()


@contextlib.contextmanager
def forked_starts():
    with _lock, mock.patch.object(subprocess, "Popen", _start):
        yield


def run_forked(*arguments, env=None, cwd=None, timeout=500):
    """Run `python *arguments` to its end, and end its children. The result's `stdout` also holds stderr."""
    env = {**os.environ, "OMP_NUM_THREADS": "1", "SGLANG_HOST_IP": "127.0.0.1", **(env or {})}
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        fork = Fork(list(map(str, arguments)), env, log.name, cwd)
        try:
            return subprocess.CompletedProcess(arguments, fork.wait(timeout), log.read())
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(fork.pid, signal.SIGKILL)


def _start(command, **options):
    if LAUNCHER not in command:
        return _popen(command, **options)
    arguments, env = command[command.index("-m") :], options["env"]
    if any(flag.startswith("--speculative-algorithm") for flag in arguments):
        env = env | {"TRITON_INTERPRET": "1"}  # the CPU platform would set it for schedulers that import afresh
    return Fork(arguments, env, options["stdout"].name)


def _preloaded_for(env):
    key = frozenset(item for item in env.items() if item[0].startswith(READ_AT_IMPORT) and item[0] not in READ_LATER)
    with _lock:
        if key not in _parents:
            _parents[key] = Preloaded(env)
        return _parents[key]


class Preloaded:
    """The test process's handle on a preloaded process, which ends when the test process does."""

    def __init__(self, env):
        env = {name: value for name, value in env.items() if name not in READ_LATER}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = _popen([sys.executable, "-u", "-P", __file__], env=env, process_group=0, **pipes)
        self._lock = threading.Lock()
        atexit.register(self._process.kill)

    def ask(self, **request):
        with self._lock:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            reply = self._process.stdout.readline()
        assert reply, "The preloaded process has ended. Its traceback is on stderr."
        return json.loads(reply)


class Fork:
    """The part of `Popen` that `ServerProcess` uses, for a child of the preloaded process."""

    def __init__(self, arguments, env, log, cwd=None):
        self._parent, self.returncode, self._lock = _preloaded_for(env), None, threading.Lock()
        self._arguments, cwd = arguments, os.path.abspath(cwd or ".")
        self.pid = self._parent.ask(arguments=arguments, env=env, log=os.path.abspath(log), cwd=cwd)

    def poll(self):
        with self._lock:
            if self.returncode is None:
                self.returncode = self._parent.ask(poll=self.pid)
            return self.returncode

    def wait(self, timeout):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() >= deadline:
                raise subprocess.TimeoutExpired(self._arguments, timeout)
            time.sleep(0.01)
        return self.returncode


def _preload():
    gc.disable()
    for name in PRELOADED:
        # Not every SGLang release has them all. One that is needed and missing fails in the server's own log.
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name)
    gc.freeze()


def _answer_requests(replies):
    """Returns only in a fork, with the request that made it."""
    for request in map(json.loads, sys.stdin):
        if "poll" in request:
            ended, status = os.waitpid(request["poll"], os.WNOHANG)
            reply = os.waitstatus_to_exitcode(status) if ended else None
        elif reply := os.fork():
            os.setpgid(reply, reply)
        else:
            return request
        print(json.dumps(reply), file=replies, flush=True)
    os._exit(0)


def _run_program(arguments, env, log, cwd, set_by_imports):
    with open(os.devnull) as nothing, open(log, "ab") as output:
        for source, target in ((nothing, 0), (output, 1), (output, 2)):
            os.dup2(source.fileno(), target)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env | set_by_imports)
    # The workers of DP replicas, of a draft and of an `Engine` are spawned, and each would import SGLang again.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    gc.enable()
    sys.path.insert(0, cwd)
    form, program, *sys.argv[1:] = arguments
    if form == "-m":
        runpy.run_module(program, run_name="__main__")
    else:
        assert form == "-c", "Expected -m or -c."
        exec(program, {"__name__": "__main__"})


if __name__ == "__main__":
    with open(os.dup(1), "w") as pipe:
        os.dup2(2, 1)  # what the imports print is not a reply
        before = set(os.environ.items())
        _preload()
        changes = dict(os.environ.items() - before)
        program = _answer_requests(pipe)
    _run_program(**program, set_by_imports=changes)
