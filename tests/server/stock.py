"""What the tests of the stock routes share."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.harness import NORM
from tests.server.senders import BroadcastSender, IpcSender, TensorSender

SENDERS = {
    "tensor": TensorSender,
    "flat-tensor": functools.partial(TensorSender, flattened=True),
    "broadcast": BroadcastSender,
    "flat-broadcast": functools.partial(BroadcastSender, flattened=True),
    "ipc-0.1.2": functools.partial(IpcSender, protocol="0.1.2"),
    "ipc-0.4.2": IpcSender,
}
TRANSPORTS = ["tensor", "broadcast", "ipc-0.4.2"]
"""One form of each."""
BUCKETS = ["tensor", "broadcast"]
"""The routes whose calls may hold any part of a model."""
ENDLESS = 4000
"""Tokens of a request that outlasts its test."""

each_tp = pytest.mark.parametrize("server", ["tp1", "tp2"], indirect=True)
each_layout = pytest.mark.parametrize("server", ["tp1", "tp2", "dp2"], indirect=True)


def ranks(server):
    status = server.status()
    return status["tp_size"] * status["dp_size"]


def connect(server, route, **options):
    return SENDERS[route](server.url, ranks(server), **options)


def checksum(server, **fields):
    """SGLang's own, over all that each rank holds."""
    return server.ok("/weights_checker", action="checksum", **fields)["per_engine_checksum"]


def accepted(reply):
    assert reply.status_code == 200 and reply.json()["success"] is True, reply.text


def refused(reply, *words):
    assert 400 <= reply.status_code < 500, reply.text
    body = reply.json()
    message = body["message"] if "message" in body else body["error"]["message"]
    assert not body.get("success") and all(word in message for word in words), message


def norm(version):
    """A small bucket."""
    return {NORM: version.tensors[NORM]}


def differing(server, tensors, **options):
    with server.publisher() as publisher:
        return publisher.verify(tensors, **options)


def side_by_side(check, *servers):
    """So that the servers' deadlines pass at the same time."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(check, servers))
