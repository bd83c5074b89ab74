"""What an actor starts in place of SGLang: a stand-in, which the test's `Hatchery` forks, so that it is up at once."""

import json
import select
import socket

from liveweights.errors import ServerUnavailable


class Toy:
    """The parts of `ServerProcess` that an actor uses. Either end of its connection ends with the other."""

    log_path = "/dev/null"

    def __init__(self, model_path, *flags, host, env, timeout):
        assert host == "127.0.0.1"
        self._lifeline = socket.socket(socket.AF_UNIX)
        self._lifeline.connect(model_path)

    @property
    def alive(self):
        return not select.select([self._lifeline], [], [], 0)[0]

    def log(self):
        return "The toy's last words."

    def wait_ready(self):
        with self._lifeline.makefile() as lines:
            if not (line := lines.readline()):
                raise ServerUnavailable("The toy is broken.")
        self.pid, self.url = json.loads(line)
        return self

    def stop(self):
        self._lifeline.close()
