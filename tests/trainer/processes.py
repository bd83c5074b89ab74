"""Stand-in servers and publishers as processes, to kill and to freeze. They are forked, so that each starts at once."""

import asyncio
import contextlib
import ctypes
import json
import logging
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import psutil
import torch
import uvicorn

from liveweights import Publisher
from liveweights.core import delta, digest
from liveweights.trainer.decision import Rolling
from tests import toy
from tests.standin import StandIn, StandInProcess
from tests.trainer.tools import Watched, big, interrupted

_PR_SET_PDEATHSIG = 1


class Forked(StandInProcess):
    def __init__(self, pid, url):
        self.pid, self.url, self.process = pid, url, psutil.Process(pid)

    @property
    def alive(self):
        return self.process.is_running()

    def freeze(self):
        self.process.suspend()
        while self.process.status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)

    def thaw(self):
        self.process.resume()

    def stop(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
            self.process.wait(60)


class Nursery:
    """The process that they are forked from. They end with it, and it ends with its owner."""

    def __init__(self):
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.trainer.processes"],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self._process.stdout.readline(), "The nursery did not start."

    def fork(self, job, **arguments):
        print(json.dumps([job, arguments]), file=self._process.stdin, flush=True)
        return Forked(*json.loads(self._process.stdout.readline()))

    def close(self):
        self._process.communicate()


def _announce(url=""):
    print(json.dumps([os.getpid(), url]), file=_replies, flush=True)


def _servers(count=1, quiet=False, **arguments):
    if quiet:
        logging.disable(logging.WARNING)
    # Uvicorn wakes ten times a second to see if it should exit. These are killed, and hundreds would fill a core.
    uvicorn.Server.main_loop = lambda _: asyncio.Event().wait()
    _announce(" ".join(StandIn(**arguments).url for _ in range(count)))
    signal.pause()


def _publisher(urls, point, transport="auto"):
    """Publishes `big(1)` as "1", and stops itself at the point, for its owner to kill."""

    def halt(*_):
        # To this thread. Sent to the process, it may go to another, and this one runs on for a moment.
        signal.raise_signal(signal.SIGSTOP)

    _announce()
    servers, weights, rolling = [Watched(url) for url in urls], big(1), Rolling()
    if point == "staging":
        weights = interrupted(weights, halt)
    elif point == "checking":
        rolling = Rolling(check=halt)
    elif point == "checked":
        rolling = Rolling(check=bool)
        servers[2].before["/commit_weight_update"] = halt
    elif point == "committed":
        servers[-1].after["/commit_weight_update"] = halt
    else:
        servers[{"voted": 0, "committing": 1}[point]].before["/commit_weight_update"] = halt
    Publisher(servers, transport).publish(weights, "1", rolling=rolling)


def _serve():
    global _replies
    _replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # NIXL logs to stdout.
    torch.set_num_threads(1)
    # What is compiled or imported on first use is loaded once, for them all.
    old, new = torch.zeros(64, dtype=torch.bfloat16), torch.eye(64, dtype=torch.bfloat16)[0]
    digest.tensor_digest(toy.NORM, old)
    delta.apply(old, delta.encode(old.clone(), new))
    StandIn().stop()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    _announce()
    for line in sys.stdin:
        job, arguments = json.loads(line)
        if not os.fork():
            try:
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                {"servers": _servers, "publisher": _publisher}[job](**arguments)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)


if __name__ == "__main__":
    _serve()
