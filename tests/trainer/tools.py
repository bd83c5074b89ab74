"""Weights for the fleet's tests, and ways to act at a chosen point of an update."""

import functools

import torch

from liveweights.trainer.client import Server
from tests import toy

HIDDEN = 1536
"""Makes a model of 29 MB: more than a ring holds, so a server that stops reading stops the stream."""


@functools.cache
def big(seed):
    return toy.weights(seed, HIDDEN)


def stepped(weights, seed, share=0.01):
    """As after an optimizer step: a few values move by one unit in the last place."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: (tensor.view(torch.int16) + (torch.rand(tensor.shape, generator=generator) < share)).view(tensor.dtype)
        for name, tensor in weights.items()
    }


def nbytes(weights):
    return sum(tensor.nbytes for tensor in weights.values())


def interrupted(weights, act):
    """The weights as pairs, with a call to `act` once the first frame has gone."""
    for index, pair in enumerate(weights.items()):
        if index == 2:
            act()
        yield pair


def assert_serve(servers, weights, version):
    """By what they generate, and by what they say."""
    token = toy.token(weights)
    for server in servers:
        assert server.token() == token
        assert server.status()["version"] == version


class Watched(Server):
    """Runs a hook, once, before or after a call to a path, and lists the paths that were called."""

    def __init__(self, url):
        super().__init__(url)
        self.before, self.after, self.paths = {}, {}, []

    def call(self, path, body, reply, timeout=None):
        self.paths.append(path)
        self.before.pop(path, bool)()
        answer = super().call(path, body, reply, timeout)
        self.after.pop(path, bool)()
        return answer
