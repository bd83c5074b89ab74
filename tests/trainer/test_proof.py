"""A proof compares something, and the publisher's own copy of the weights is never trusted blindly."""

import dataclasses

import pytest
import torch

from liveweights import Publisher, UpdateRefused
from liveweights.core import delta
from liveweights.core.hostcopy import HostCopy
from liveweights.worker import startup
from tests import toy
from tests.standin import StandIn
from tests.trainer.tools import assert_serve, stepped

W1 = toy.weights(1, 256)
W2 = stepped(W1, 2)


def flip_a_bit(tensor):
    tensor.view(-1).view(torch.int16)[5] ^= 4


def test_a_proof_that_compared_nothing_is_an_error(start, connect):
    publisher = connect(start(hidden=256))
    publisher.publish(used_up := iter(W1.items()))
    for nothing in ({}, [], used_up, {toy.IGNORED: torch.ones(4)}):
        with pytest.raises(UpdateRefused, match="Nothing was compared"):
            publisher.verify(nothing)
    with pytest.raises(UpdateRefused, match="Nothing was compared"):
        publisher.verify(W1, keep=lambda name: False)
    assert publisher.verify({toy.Q: W1[toy.Q], toy.IGNORED: torch.ones(4)}) == []
    assert publisher.verify({toy.Q: W2[toy.Q]}) == [toy.Q]


@pytest.mark.parametrize("seed", range(4))
def test_a_host_copy_gives_no_delta_from_values_that_have_rotted(seed):
    old = toy.weights(seed, 256)[toy.Q]
    new, copy = stepped({toy.Q: old}, seed)[toy.Q], HostCopy()
    copy.put(toy.Q, old)
    delta.apply(patched := old.clone(), copy.put_delta(toy.Q, new))
    assert torch.equal(patched, new)
    flip_a_bit(copy[toy.Q])
    assert copy.put_delta(toy.Q, old if seed % 2 else new) is None
    assert torch.equal(copy[toy.Q], old if seed % 2 else new)


def test_a_bit_that_flips_in_the_publishers_copy_is_not_served(start, connect):
    publisher = connect(servers := start(hidden=256), delta=True)
    publisher.publish(W1, "1")
    flip_a_bit(publisher._sender.copies["target"][1][toy.Q])
    assert publisher.publish(W2, "2").delta
    assert_serve(servers, W2, "2")


def test_a_flipped_bit_does_not_reach_servers_that_catch_up_even_if_they_are_the_majority(start, connect):
    first, *others = start(3, hidden=256)
    publisher = connect([first], delta=True)
    publisher.publish(W1, "1")
    publisher.servers += connect(others).servers
    flip_a_bit(publisher._sender.copies["target"][1][toy.Q])
    assert list(publisher.level().behind) == [server.url for server in others]
    publisher.min_servers = 1
    receipt = publisher.publish({toy.NORM: W2[toy.NORM]}, "2", partial=True)
    assert list(receipt.failed) == [server.url for server in others]
    assert_serve([first], W1 | {toy.NORM: W2[toy.NORM]}, "2")
    assert_serve(others, toy.weights(0, 256), "default")


@pytest.mark.parametrize("catches_up_in", ["level", "publish"])
def test_a_catch_up_carries_the_optional_tensors_that_were_committed(monkeypatch, catches_up_in):
    def with_optional_norm(*arguments, survey=startup.survey, **options):
        found = survey(*arguments, **options)
        return dataclasses.replace(found, manifest=dataclasses.replace(found.manifest, optional=frozenset([toy.NORM])))

    monkeypatch.setattr(startup, "survey", with_optional_norm)
    with StandIn(hidden=256) as first, StandIn(hidden=256) as late, Publisher(first.url, delta=True) as publisher:
        publisher.publish(W1, "1")
        with pytest.raises(ZeroDivisionError):
            publisher.publish({toy.NORM: -W1[toy.NORM]}, "2", partial=True, progress=lambda size: 1 / 0)
        publisher.servers += Publisher(late.url).servers
        if catches_up_in == "level":
            assert publisher.level().caught_up == [late.url]
        else:
            assert publisher.publish({toy.Q: W1[toy.Q]}, "1", partial=True).caught_up == [late.url]
        assert_serve([first, late], W1, "1")
