"""Staging, the commit and the digest on a GPU, each beside the plain torch operation that does the least it could.

    python -m benchmark.cuda [--hidden 8192] [--device cuda:0]

It needs no SGLang: the model is a toy with fused weights, of 12 * hidden**2 bytes. Each time is the median of five.
`--device cpu` runs the same code, to try it out.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator

import torch

from liveweights import ops
from liveweights.core.tensors import as_bytes, buckets_of
from tests import toy
from tests.worker.world import World

REPEATS = 5
Row = tuple[str, float, str, float]


def seconds(work: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(1 + REPEATS):
        started = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def measure(device: torch.device, shadow: str, hidden: int) -> Iterator[Row]:
    world = World(device=device, hidden=hidden, shadow="auto" if shadow == "device" else "host", swaps=False)
    rank, model, checkpoint = world.ranks[0], world.models[0], toy.weights(1, hidden)
    for sender, place in (("host", "cpu"), ("device", device)):
        sent = {name: tensor.to(place) for name, tensor in checkpoint.items()}

        def stage(sent: dict[str, torch.Tensor] = sent) -> None:
            world.abort()
            world.begin()
            world.stage(buckets_of(sent.items()))
            world.call(ops.Vote())

        load = seconds(lambda sent=sent: model.load(sent.items()), device)
        yield f"Stage from the {sender} into a {shadow} shadow", seconds(stage, device), "unchecked load", load

    lives = [as_bytes(storage) for storage in world.surveys[0].storages]
    spares = [as_bytes(rank.shadow(storage)) for storage in world.surveys[0].storages]
    copy = seconds(lambda: [live.copy_(spare, True) for live, spare in zip(lives, spares, strict=True)], device)
    exchange = functools.partial(rank.shadow.exchange, world.surveys[0].storages)
    yield f"Pause with a {shadow} shadow", seconds(exchange, device), "one copy from it", copy
    if shadow == "device":
        yield "Digest of serving memory", seconds(world.read, device), "one copy on the device", copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=8192)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        print("The CUDA benchmark is skipped: there is no CUDA device.")
        return
    print("| Step | ms | Peer | Peer, ms | Ratio |")
    print("|---|---|---|---|---|")
    for shadow in ("device", "host"):
        for step, ours, peer, theirs in measure(options.device, shadow, options.hidden):
            print(f"| {step} | {1e3 * ours:.2f} | {peer} | {1e3 * theirs:.2f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
