"""`Tasks` and the manager on two gloo ranks. The functions without `test_` run on each."""

import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from liveweights.errors import Conflict, LiveWeightsError
from liveweights.worker.tasks import Tasks
from tests import toy
from tests.gather.ranks import Ranks
from tests.worker.world import World, digest_of_checkpoint


@pytest.fixture(scope="module")
def ranks():
    with Ranks() as ranks:
        yield ranks


def make_tasks():
    return Tasks(dist.group.WORLD, torch.device("cpu"))


def uneven_work():
    """Rank 1's first piece of work ends only after 20 steps, and after a task that began later."""
    tasks, gate, log, step = make_tasks(), threading.Event(), [], 0

    def slow():
        return tasks.rank == 0 or gate.wait(120)

    def quick():
        threads = []
        tasks.between_steps(lambda: threads.append(threading.current_thread()))
        return threads == [threading.main_thread()] != [threading.current_thread()]

    async def run(work):
        results = await tasks.later(work)
        log.append((work.__name__, results, step))

    tasks.start(run(slow))
    tasks.start(run(quick))
    while tasks.pending:
        if (step := step + 1) > 20 and log:
            gate.set()
        tasks.tick(0.001)
    return log


def test_ranks_resume_in_the_same_step_and_slow_work_holds_up_no_other(ranks):
    first, second = ranks.run(uneven_work)
    assert first == second
    assert [entry[:2] for entry in first] == [("quick", [True, True]), ("slow", [True, True])]
    assert first[1][2] > 20


def failing_on_rank_1(error, where):
    tasks, seen = make_tasks(), []

    def work():
        if tasks.rank == 1:
            raise error

    async def run():
        try:
            if where == "now":
                tasks.now(work)
            else:
                await tasks.later(work if where == "later" else lambda: tasks.between_steps(work))
        except LiveWeightsError as raised:
            seen.append((raised.status_code, raised.kind, str(raised)))
        seen.append(await tasks.later(lambda: tasks.rank))

    tasks.start(run())
    while tasks.pending:
        tasks.tick(0.005)
    return seen


@pytest.mark.parametrize("where", ["now", "later", "between steps"])
@pytest.mark.parametrize(
    ("error", "seen"),
    [
        (Conflict("No.", "busy"), (409, "busy", "No.")),
        (KeyError(3), (400, "internal", "Rank 1 failed with KeyError: 3")),
    ],
)
def test_a_failure_on_rank_1_alone_reaches_both_and_they_stay_in_step(ranks, error, seen, where):
    assert ranks.run(failing_on_rank_1, error, where) == [[seen, [0, 1]]] * 2


@pytest.mark.parametrize(
    ("kind", "fault", "weights", "seed"),
    [
        ("plain", "shadow.cover", "ready", 0),
        ("plain", "transaction.vote", "ready", 0),
        ("plain", "transaction.commit", "ready", 0),
        ("derived", "transaction.commit", "ready", 0),
        ("packed for good", "transaction.commit", "ready", 0),
        ("plain", "shadow.exchange", "damaged", 0),
        ("repacked", "transaction.commit", "damaged", 1),
    ],
)
def test_an_update_commits_on_every_rank_or_on_none(kind, fault, weights, seed, monkeypatch):
    world = World(2, kind)
    world.begin()
    owner, method = fault.split(".")
    with monkeypatch.context() as patch:
        patch.setattr(getattr(world.ranks[1], owner), method, mock.Mock(side_effect=MemoryError("full")))
        with pytest.raises(LiveWeightsError, match=r"^Rank 1 failed with MemoryError: full$"):
            world.stage(toy.weights(1))
            world.commit()
        world.abort()
    assert (world.state.weights, world.status.version) == (weights, "0")
    assert world.serves(toy.weights(seed))
    world.update(toy.weights(2), "2")
    digest = None if kind == "repacked" else digest_of_checkpoint(toy.weights(2))
    assert (world.state.weights, world.status.version, world.status.digest) == ("ready", "2", digest)
    assert world.serves(toy.weights(2))
