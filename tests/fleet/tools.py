"""The test's end of `launch.Toy`, and what the tests ask of a fleet."""

import contextlib
import functools
import json
import select
import socketserver
import threading

import httpx

from tests import toy, waiting

until = functools.partial(waiting.until, seconds=240)


class Hatchery(socketserver.ThreadingUnixStreamServer):
    """No server starts while `open` is clear, and each start fails while `broken` is true."""

    daemon_threads = True

    def __init__(self, path, nursery):
        super().__init__(path, None)
        self.path, self.open, self.broken, self.arguments = path, threading.Event(), False, {"timeout": 120.0}
        self.servers = {}
        self._nursery, self._lock = nursery, threading.Lock()
        self.open.set()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def finish_request(self, request, client_address):
        self.open.wait()
        if self.broken:
            return
        with self._lock:
            server = self._nursery.fork("servers", **self.arguments)
        with server, contextlib.suppress(ConnectionError):
            self.servers[server.url] = server
            request.sendall(json.dumps([server.pid, server.url]).encode() + b"\n")
            while server.alive and not select.select([request], [], [], 0.05)[0]:
                pass

    def close(self):
        self.broken = True
        self.open.set()
        self.shutdown()
        self.server_close()


def add_node(cluster, loopback, tries=5, **options):
    """It has no CPUs, for which Ray would start idle workers."""
    try:
        with loopback.applied():
            return cluster.add_node(num_cpus=0, include_dashboard=False, **options)
    except Exception as error:
        # Ray gives its own processes a fixed time to start, which a loaded machine can miss.
        if tries == 1 or "timed out" not in str(error).lower():
            raise
        return add_node(cluster, loopback, tries - 1, **options)


@functools.cache
def token(seed):
    return toy.token(toy.weights(seed))


def urls(fleet):
    return [server.url for server in fleet.servers]


def states(fleet):
    return sorted(member.state for member in fleet.members())


def replaced(fleet, *old):
    """Wait until the servers at these URLs are gone, and every member serves the newest version."""
    until(lambda: all(each.lag == 0 and each.place.url not in old for each in fleet.members()))


def ask(fleet, tokens=1, **options):
    """The label and the token of one completion."""
    (completion,) = fleet.generate([[1]], max_new_tokens=tokens, **options)
    assert len(completion.token_ids) == tokens
    return completion.versions[-1], completion.token_ids[-1]


def assert_serves(fleet, size, label, weights):
    """By each server's status, its memory and what it generates."""
    assert [status.version for status in fleet.statuses().values()] == [label] * size
    assert fleet.verify(weights) == []
    for url in urls(fleet):
        reply = httpx.post(f"{url}/generate", json={"input_ids": [1]}, timeout=120, trust_env=False, verify=False)
        assert reply.json()["output_ids"] == [toy.token(weights)]
