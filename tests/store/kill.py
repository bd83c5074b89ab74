import itertools
import os
import signal
import sys

import torch

EVENTS = {"open", "os.mkdir", "os.link", "os.rename", "os.remove", "os.rmdir"}


def killed_at(point, function, *arguments):
    """Call `function` in a child that gets SIGKILL at its `point`-th change to a file. False if it made fewer."""
    pid = os.fork()
    if pid == 0:
        count = itertools.count()

        def step():
            if next(count) == point:
                os.kill(os.getpid(), signal.SIGKILL)

        def audit(event, details):
            if event in EVENTS and (event != "open" or details[2] & os.O_CREAT):
                step()

        try:
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
            sys.addaudithook(audit)
            function(*arguments)
            step()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0
