"""`Tasks` and the manager on two real gloo ranks. The functions without `test_` run on each."""

import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from liveweights import ops
from liveweights.core.tensors import Feed
from liveweights.errors import Conflict, LiveWeightsError
from liveweights.protocol import DiskSource
from liveweights.worker.manager import WeightManager
from liveweights.worker.survey import survey
from liveweights.worker.tasks import Tasks
from tests import toy
from tests.gather.ranks import Ranks
from tests.worker.world import digest_of_checkpoint, make_rank, pieces, started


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


def update_with_a_fault(kind, fault):
    """What is served, as a seed, after an update that fails on rank 1, and after the next."""
    tasks = make_tasks()
    shard = {"rank": tasks.rank, "size": 2, "kind": kind}
    model = started(toy.Toy, toy.weights(0), **shard)
    rank = make_rank(model, survey(model, toy.manifest(), tasks.gather, tasks.rank), between_steps=tasks.between_steps)
    manager = WeightManager(rank=rank, tasks=tasks, sources=mock.Mock(), generation=mock.Mock(), runners=mock.Mock())
    manager.sources.groups.names = []
    manager.generation.settle.return_value = manager.generation.switched.return_value = None
    manager.sources.stage = lambda source, transaction: transaction.stage(
        Feed(buckets=pieces(toy.weights(int(source.path))))
    )
    seeds = {started(toy.Toy, toy.weights(seed), **shard).forward(): seed for seed in range(3)}

    def call(*requested):
        outcomes = []
        manager.submit(requested, outcomes.append)
        while tasks.pending:
            tasks.tick(0.005)
        return outcomes[0]

    def update(seed):
        begin = ops.Begin(id="id", role="target", partial=False, in_place=manager.unavailable)
        failure = call(begin, ops.Stage(DiskSource(str(seed))), ops.Vote(), ops.Commit(version=str(seed))).failure
        state = call(ops.Abort()).state
        target = state.models["target"]
        return failure and failure.message, state.weights, target.version, seeds.get(model.forward()), target.digest

    with mock.patch(f"liveweights.worker.{fault}", side_effect=MemoryError("full")) if tasks.rank else mock.MagicMock():
        failed = update(1)
    return failed, update(2)


@pytest.mark.parametrize(
    ("kind", "fault", "weights", "seeds"),
    [
        ("plain", "shadow.Shadow.cover", "ready", [0, 0]),
        ("plain", "transaction.Transaction.vote", "ready", [0, 0]),
        ("plain", "transaction.Transaction.commit", "ready", [0, 0]),
        ("derived", "shadow.Shadow.swap", "ready", [0, 0]),
        ("plain", "shadow.Shadow.exchange", "damaged", [0, 0]),
        ("repacked", "transaction.Transaction.commit", "damaged", [1, 1]),
    ],
)
def test_an_update_commits_on_every_rank_or_on_none(ranks, kind, fault, weights, seeds):
    digest = None if kind == "repacked" else digest_of_checkpoint(toy.weights(2))
    for (failed, mended), seed in zip(ranks.run(update_with_a_fault, kind, fault), seeds, strict=True):
        assert failed[:4] == ("Rank 1 failed with MemoryError: full", weights, "0", seed)
        assert mended == (None, "ready", "2", 2, digest)
