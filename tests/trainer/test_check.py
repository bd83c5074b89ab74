"""The dry run: it agrees with what a publish then does, and changes nothing."""

import random

import pytest
import torch

from liveweights import Publisher, UpdateRefused
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import Spec
from liveweights.trainer import problems
from tests import toy, toy_lora
from tests.standin import StandIn

W1 = toy.weights(1)


@pytest.fixture(scope="module")
def server():
    with StandIn(tp=2) as server:
        yield server


@pytest.fixture
def publisher(server):
    with Publisher(server.url) as publisher:
        yield publisher


def on_meta(weights):
    return {name: tensor.to("meta") for name, tensor in weights.items()}


@pytest.mark.parametrize("form", [dict, on_meta, lambda weights: iter(weights.items())])
def test_a_model_that_fits(server, publisher, form):
    before = server.status(), publisher.history()
    report = publisher.check(form(W1))
    assert report.ok and report.problems == [] and report.nbytes == sum(tensor.nbytes for tensor in W1.values())
    (route,) = report.routes
    assert (route.server, route.transport, route.staging, route.waits_in) == (server.url, "shm", "plan", "shadow")
    assert route.memory_bytes == sum(parameter.nbytes for parameter in server.ranks[0].model.root.parameters())
    assert (server.status(), publisher.history()) == before


def test_every_problem_is_listed_at_once(publisher):
    out = toy.Q.replace("q_proj", "o_proj")
    weights = on_meta(W1) | {
        toy.EMBEDDING: torch.empty(toy.VOCABULARY + 3, 64),
        toy.Q: W1[toy.Q][:32],
        out: W1[out].to(torch.float8_e4m3fn),
        "v_head.summary.weight": torch.empty(1, 64),
    }
    del weights[toy.NORM]
    report = publisher.check(weights)
    causes = {(problem.kind, problem.name): problem.cause for problem in report.problems}
    expected = {
        ("shape", toy.EMBEDDING): "vocabulary",
        ("shape", toy.Q): "shard",
        ("dtype", out): "quantized",
        ("name", "v_head.summary.weight"): "keep=",
        ("incomplete", toy.NORM): "",
    }
    assert not report.ok and causes.keys() == expected.keys()
    assert all(word in causes[problem] and problem[1] in str(report) for problem, word in expected.items())


def experts(form, prefix="model."):
    spec, layers = Spec((4, 4), torch.bfloat16), [f"{prefix}layers.{layer}.mlp.experts" for layer in range(50)]
    return {f"{layer}.{name}": spec for layer in layers for name in form}


ONE_BY_ONE = [f"{expert}.{name}.weight" for expert in range(50) for name in ("w1", "w2")]


@pytest.mark.parametrize(
    ("given", "cause", "lines"),
    [
        (experts(ONE_BY_ONE, "policy.model."), "the prefix 'policy.' where the server has ''", 2),
        (experts(ONE_BY_ONE, ""), "the prefix '' where the server has 'model.'", 2),
        (experts(ONE_BY_ONE, "transformer."), "the prefix 'transformer.' where the server has 'model.'", 2),
        (experts(["w12"]), "experts are fused on one side", 2),
        (experts(ONE_BY_ONE[:50]), "another number of layers or experts", 1),
    ],
    ids=["added", "lost", "other", "fused", "fewer"],
)
def test_thousands_of_like_names_are_one_line(given, cause, lines):
    found = problems.find(Manifest(specs=experts(ONE_BY_ONE)), given, partial=False)
    assert len(found) >= 2500 and len(problems.lines_of(found)) == lines
    assert all(cause in line for line in problems.lines_of(found))


@pytest.mark.parametrize("seed", range(25))
def test_it_is_ok_exactly_if_a_publish_is_taken(publisher, seed):
    seeded, weights = random.Random(seed), dict(W1)
    for name in seeded.sample(list(W1), seeded.randint(0, 2)):
        tensor = weights.pop(name)
        options = [{}, {name: tensor.float()}, {name: tensor[1:]}, {name: tensor.int()}, {f"x.{name}": tensor}]
        weights |= seeded.choice([*options, {name: tensor, toy.IGNORED: torch.ones(4)}])
    options = seeded.choice([{}, {"partial": True}, {"frozen": ["model.layers.1."]}])
    report = publisher.check(weights, **options)
    try:
        publisher.publish(weights, **options)
    except UpdateRefused as refusal:
        assert refusal.kind in {problem.kind for problem in report.problems}
    else:
        assert report.ok, report


def test_the_state_of_servers_and_unreadable_models_are_problems_too(server, publisher):
    assert [problem.kind for problem in publisher.check(42).problems] == ["type"]
    publisher.sleep()
    assert [(problem.kind, problem.name) for problem in publisher.check(W1).problems] == [("asleep", server.url)]
    publisher.wake()
    (route,) = publisher.check(W1).routes
    assert (route.staging, route.memory_bytes) == (publisher.publish(W1).staging, 0)
    with StandIn() as gone:
        pass
    with Publisher([server.url, gone.url]) as both:
        report = both.check(W1)
    assert [(problem.kind, problem.name) for problem in report.problems] == [("unavailable", gone.url)]
    with Publisher([server.url, gone.url], min_servers=1) as either:
        lenient = either.check(W1)
    assert lenient.ok and [problem.name for problem in lenient.left_out] == [gone.url] and gone.url in str(lenient)


def test_only_an_adapter_of_the_served_rank_may_be_partial():
    def half(r):
        tensors = {name: each for name, each in toy_lora.weights(1, r).items() if ".layers.0." in name}
        return publisher.check(tensors, partial=True, adapter="policy", config=toy_lora.config(r))

    with StandIn(lora=True) as server, Publisher(server.url) as publisher:
        assert not (half(4).ok or half(toy_lora.MAX_RANK + 1).ok)
        assert publisher.history() == []
        publisher.publish(toy_lora.weights(1), adapter="policy", config=toy_lora.config())
        assert half(4).ok and not half(8).ok


def test_it_names_the_transport_and_the_memory():
    with StandIn(node="elsewhere", shadow="journal") as far, StandIn() as near:
        with Publisher([far.url, near.url]) as publisher:
            report = publisher.check(W1)
        assert [(each.transport, each.waits_in) for each in report.routes] == [("relay", "journal"), ("shm", "shadow")]
        for transport in ("broadcast", "direct"):
            with Publisher(near.url, transport, delta=False) as plain, Publisher(near.url, transport, True) as deltas:
                without, with_copy = plain.check(W1), deltas.check(W1)
            assert without.routes[0].transport == transport
            assert with_copy.trainer_bytes - without.trainer_bytes == without.nbytes
