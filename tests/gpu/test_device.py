"""The CUDA path, with no SGLang. Each test also runs on the CPU, which proves its logic and nothing about a GPU."""

import contextlib
import ctypes
import itertools
import pickle
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import pytest
import torch
import torch.multiprocessing

from liveweights import ops
from liveweights.core.digest import Job, scan
from liveweights.core.tensors import Feed, Piece, as_bytes
from liveweights.errors import UpdateRefused
from liveweights.transport import tensor
from liveweights.worker import by_twin
from liveweights.worker.model import all_storages
from tests import toy
from tests.core.test_digest import FLOATS, random_bits, stage_cut
from tests.gpu.places import DEVICE, GPU, GPU_OR_INTERPRETER, INTERPRETED, interpreting, stall
from tests.trainer.tools import stepped
from tests.worker.test_staging import Requantized, changed, patches
from tests.worker.world import Given, World, digest_of_checkpoint, pieces

A, B, C = (toy.weights(seed) for seed in range(3))
CUDA = "cuda:0"


@pytest.fixture(autouse=True)
def kernels(request):
    with interpreting() if "device" in request.fixturenames else contextlib.nullcontext():
        yield


def places(names, *cases):
    """The cases on a GPU, after one with everything on the CPU."""
    on_cpu = ["cpu"] * len(cases[0])
    return pytest.mark.parametrize(names, [pytest.param(*on_cpu), *(pytest.param(*case, marks=GPU) for case in cases)])


DEVICES = places("device", [CUDA])
SHADOWS = places("device, shadow", [CUDA, CUDA], [CUDA, "cpu"])
ROUTES = places("device, shadow, sender", *([CUDA, *pair] for pair in itertools.product([CUDA, "cpu"], repeat=2)))


def where(shadow):
    """The setting that puts the shadow on this device."""
    return "host" if shadow == "cpu" else "auto"


def on(device, checkpoint):
    return {name: values.to(device) for name, values in checkpoint.items()}


def capture(world):
    """A function that reads the model through the addresses that it has now: on a GPU, a CUDA graph."""
    storages = [storage for model in world.models for storage in all_storages(model.modules)]
    if storages[0].device.type == "cpu":
        spans = [(storage.data_ptr(), storage.nbytes()) for storage in storages]
        return lambda keep=storages: b"".join(ctypes.string_at(*span) for span in spans)
    graph, views = torch.cuda.CUDAGraph(), [as_bytes(storage) for storage in storages]
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        output = torch.cat(views)

    def replay():
        graph.replay()
        return output.cpu().numpy().tobytes()

    return replay


def cold(checkpoint, size=1, **options):
    """What `capture` reads from a model on the CPU that has started on these weights."""
    models = [toy.started(checkpoint, rank=rank, size=size, **options) for rank in range(size)]
    return capture(SimpleNamespace(models=models))()


@ROUTES
def test_a_captured_graph_sees_the_commit_and_the_rollback(device, shadow, sender):
    world = World(2, device=device, shadow=where(shadow), swaps=False)
    replay = capture(world)
    world.begin()
    world.stage(pieces(on(sender, B), 5000 if INTERPRETED else 1000))
    assert replay() == cold(A, size=2)
    world.commit()
    assert replay() == cold(B, size=2)
    assert world.status.digest == world.read() == digest_of_checkpoint(B)
    world.update(on(sender, {toy.Q: C[toy.Q].float()}), partial=True)
    assert replay() == cold(B | {toy.Q: C[toy.Q]}, size=2)
    assert world.status.digest == world.read()
    world.rollback()
    assert replay() == cold(B, size=2)


@places("device, sender", [CUDA, CUDA], [CUDA, "cpu"])
def test_a_sparse_step_waits_in_the_journal_and_keeps_its_rollback_over_a_refusal(device, sender):
    world, step = World(device=device, shadow="journal", swaps=False), stepped(A, 0)
    replay, before = capture(world), cold(A)
    world.begin()
    world.stage(pieces({name: values.float() for name, values in on(sender, step).items()}))
    assert replay() == before
    size = world.commit().journal
    assert (size.words, size.spilled_bytes) == (sum(int((step[name] != A[name]).sum()) for name in A), 0)
    assert replay() == cold(step)
    with pytest.raises(UpdateRefused, match="holds NaN"):
        world.update(on(sender, changed(stepped(step, 1), toy.NORM, float("nan"))))
    world.rollback()
    assert replay() == before


@DEVICES
@pytest.mark.parametrize("model", [{"kind": "derived"}, {"make": Requantized}], ids=["derived", "twin"])
def test_a_captured_graph_sees_derived_and_requantized_tensors(device, model):
    world = World(device=device, swaps=False, **model)
    replay = capture(world)
    world.update(on(device, B))
    assert replay() == cold(B, **model)


@ROUTES
def test_nan_is_refused_and_a_delta_is_applied(device, shadow, sender):
    world = World(2, device=device, shadow=where(shadow), swaps=False)
    with pytest.raises(UpdateRefused, match=f"{toy.Q}: holds NaN"):
        world.update(on(sender, changed(B, toy.Q, float("nan"))))
    assert world.serves(A)
    world.update(patches(A, new := changed(A, toy.Q, 5.0)))
    assert world.serves(new)
    assert world.status.digest == digest_of_checkpoint(new)


@SHADOWS
def test_the_shadow_is_where_it_was_asked_for_and_goes_with_a_release(device, shadow):
    world = World(device=device, shadow=where(shadow), swaps=False)
    replay, live = capture(world), world.surveys[0].storages[0]
    for keep in (True, False):
        world.update(B)
        spare = as_bytes(world.ranks[0].shadow(live))
        assert spare.device == torch.device(shadow)
        assert device == shadow or spare.is_pinned()
        world.release(keep=keep)
        assert device == shadow or not spare.is_pinned()
        with pytest.raises(KeyError):
            world.ranks[0].shadow(live)
        world.resume()
        if not keep:
            world.update(B)
        assert replay() == cold(B)


@DEVICES
@pytest.mark.parametrize("kind", ["plain", "derived"])
def test_staging_runs_on_a_side_stream_while_the_graph_replays(device, kind, monkeypatch):
    monkeypatch.setattr(by_twin, "BATCH_BYTES", 1)
    old, new = cold(A, kind=kind), cold(B, kind=kind)
    world = World(device=device, kind=kind, swaps=False)
    replay, streams, seen = capture(world), [], []

    def stage(transaction):
        for bucket in pieces(on(device, B)):
            stall(device)
            transaction.stage(Feed(buckets=[bucket]))
            transaction.staging.between_steps(lambda: seen.append(replay()))
        streams.append(device != "cpu" and torch.cuda.current_stream())

    world.begin()
    world.call(ops.Stage(Given(stage)))
    assert seen == [old] * len(B)
    world.commit()
    assert replay() == new
    assert device == "cpu" or streams != [torch.cuda.current_stream()]


def trainer(device, pipe):
    values = on(device, B)
    tensors = {name: torch.zeros_like(each) for name, each in values.items()}
    stall(device)
    for name, each in tensors.items():
        each.copy_(values[name])
    pipe.send(bytes(ForkingPickler.dumps(list(tensors.items()))))
    pipe.recv()
    for each in tensors.values():
        each.zero_()
    pipe.send(tensors[toy.NORM].tolist())
    pipe.recv()


@DEVICES
def test_a_trainers_memory_is_read_through_handles_and_may_change_once_staged(device):
    """CUDA IPC on a GPU, and shared memory on the CPU."""
    context = torch.multiprocessing.get_context("spawn")
    world, received = World(device=device, swaps=False), {}
    ours, theirs = context.Pipe()
    process = context.Process(target=trainer, args=(device, theirs), daemon=True)
    process.start()
    theirs.close()

    def stage(transaction):
        received.update(tensor.receive([ours.recv()], False, pickle.loads, lambda payloads: payloads[0], 120))
        transaction.stage(Feed(buckets=pieces(received)))

    try:
        world.begin()
        world.call(ops.Stage(Given(stage)))
        ours.send("staged")
        assert not any(ours.recv())
        assert not received[toy.NORM].any()
        world.commit()
        assert world.serves(B)
    finally:
        received.clear()
        process.kill()
        process.join()


@pytest.mark.parametrize("dtype", [pytest.param(dtype, marks=GPU_OR_INTERPRETER) for dtype in FLOATS], ids=str)
def test_the_digest_and_the_finite_check_are_the_cpus(dtype):
    def run(jobs):
        with interpreting():
            return scan(jobs)

    rectangles, cut = [((0, 2), (0, 101)), ((0, 2), (101, 251)), ((2, 5), (0, 251))], [(0, 303), (303, 1255)]
    bits = random_bits((5, 251), dtype, 0)
    assert stage_cut(run, bits, rectangles, cut, DEVICE, DEVICE) == stage_cut(scan, bits, rectangles, cut)
    values = torch.ones(10, 9).fill_diagonal_(float("nan")).to(dtype).to(DEVICE)
    assert [each.finite for each in run([Job.reading(Piece.whole("w", row)) for row in values])] == [False] * 9 + [True]
