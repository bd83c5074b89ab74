"""The device's kernels and whole updates on a GPU, each beside one plain `copy_` of as many bytes on that GPU.

    python -m benchmark.cuda [--hidden 8192] [--device cuda:0] [--repeats 5]

It needs no SGLang: the model is a toy with fused weights, of 12 * hidden**2 bytes. Each time is a median.
`TRITON_INTERPRET=1` with `--device cpu --hidden 64` runs the same code, to try it out.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable, Iterator

import torch

from liveweights import ops
from liveweights.core import table
from liveweights.core.digest import key_of
from liveweights.core.tensors import buckets_of
from liveweights.transport.device_ring import SLOT_BYTES
from tests import toy
from tests.gpu.places import interpreting, sharing
from tests.gpu.trainer import Trainer
from tests.worker.world import World

Rows = Iterator[tuple[str, float]]


class Bench:
    """Owns the options of one run, and the model's checkpoint on the device."""

    def __init__(self, device: torch.device, hidden: int, repeats: int) -> None:
        self.device, self.hidden, self.repeats = device, hidden, repeats
        self.first = {name: tensor.to(device) for name, tensor in toy.weights(0, hidden).items()}
        self.nbytes = sum(tensor.nbytes for tensor in self.first.values())

    def seconds(self, work: Callable[[], object]) -> float:
        return statistics.median([self._once(work) for _ in range(1 + self.repeats)][1:])

    def plain_copy(self) -> float:
        source, target = (torch.ones(self.nbytes, dtype=torch.uint8, device=self.device) for _ in range(2))
        return self.seconds(lambda: target.copy_(source))

    def kernels(self) -> Rows:
        device, size = self.device, self.nbytes
        live = torch.cat([tensor.view(-1) for tensor in self.first.values()])
        new, wide, spare = stepped(live), live.float(), torch.empty_like(live)

        def rows(memory: torch.Tensor, source: torch.Tensor | None = None):
            origin = (source.data_ptr(), source.nbytes) if source is not None else (0, 0)
            key = key_of("w", torch.bfloat16)
            return table.of([(memory.data_ptr(), size, *origin, 0, size, 1, size, *key, source is wide)])

        yield "Kernel: digest and finite check", self.seconds(lambda: table.scan(rows(live), device))
        yield "Kernel: copy, digest and finite check", self.seconds(lambda: table.scan(rows(spare, new), device))
        yield "Kernel: the same from float32", self.seconds(lambda: table.scan(rows(spare, wide), device))
        yield (
            "Kernel: collect a journal, 1% changed",
            self.seconds(lambda: table.compare(rows(live, new), device, size)),
        )
        entries = table.compare(rows(live, new), device, size).entries
        assert len(entries) == (live.view(torch.int16) != new.view(torch.int16)).sum()
        yield "Kernel: exchange that journal", self.seconds(lambda: table.exchange([entries]))
        yield "Kernel: exchange a shadow", self.seconds(lambda: table.swap(rows(live, spare), device))

    def updates(self) -> Rows:
        sparse = {name: stepped(tensor) for name, tensor in self.first.items()}
        dense = {name: -tensor for name, tensor in self.first.items()}
        for place, setting, second in (
            ("a journal, 1% changed", "journal", sparse),
            ("a device shadow, all changed", "auto", dense),
            ("a host shadow, all changed", "host", dense),
        ):
            world, versions = self._world(setting), [self.first, second]
            staging, pause = self._race(world, lambda turn, w=world, v=versions: w.stage(buckets(v[turn % 2])))
            yield f"Stage into {place}", staging
            yield f"Pause with {place}", pause
            if setting == "journal":
                yield "Digest of serving memory", self.seconds(world.read)
            world.release()

    def transports(self) -> Rows:
        with sharing(self.device), contextlib.closing(Trainer(self.device, self.hidden)) as trainer:
            world = self._world("auto")
            for transport, name in (("ipc", "CUDA IPC"), ("shm", "the ring in host memory")):
                for seed in (1, 0):  # The trainer makes these weights at its first use of them.
                    world.begin()
                    trainer.stage(world, transport, seed)
                    world.abort()
                staging, _ = self._race(world, lambda turn, by=transport: trainer.stage(world, by, turn % 2))
                yield f"Cast, send and stage by {name}", staging

    def _world(self, shadow: str) -> World:
        return World(device=self.device, hidden=self.hidden, shadow=shadow, swaps=False)

    def _race(self, world: World, stage: Callable[[int], object]) -> tuple[float, float]:
        """The seconds from the begin to the vote, and those of the commit. Updates alternate between two versions."""
        times = []
        for turn in range(1, 2 + self.repeats):
            staging = self._once(lambda turn=turn: (world.begin(), stage(turn), world.call(ops.Vote())))
            times.append((staging, world.call(ops.Commit(version=str(turn))).receipt.pause_seconds))
            assert world.status.digest == world.read()
        staging, pause = zip(*times[1:], strict=True)
        return statistics.median(staging), statistics.median(pause)

    def _once(self, work: Callable[[], object]) -> float:
        synchronize = torch.get_device_module(self.device).synchronize
        synchronize(self.device)
        started = time.perf_counter()
        work()
        synchronize(self.device)
        return time.perf_counter() - started


def buckets(weights: dict[str, torch.Tensor]):
    return buckets_of(weights.items(), SLOT_BYTES)


def stepped(values: torch.Tensor) -> torch.Tensor:
    """As after an optimizer step: one value in a hundred moves by one unit in the last place."""
    return (values.view(torch.int16) ^ (torch.rand(values.shape, device=values.device) < 0.01)).view(values.dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=8192)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if options.device.type == "cuda":
        if not torch.cuda.is_available():
            print("The CUDA benchmark is skipped: there is no CUDA device.")
            return
        torch.cuda.set_device(options.device)
    torch.manual_seed(0)
    bench = Bench(options.device, options.hidden, options.repeats)
    copy = bench.plain_copy()
    print(f"| {bench.nbytes / 1e6:.1f} MB of bf16 | ms | GB/s | Times a `copy_` |\n|---|---|---|---|")
    with interpreting():
        for rows in ([("Plain `copy_`", copy)], bench.kernels(), bench.updates(), bench.transports()):
            for step, ours in rows:
                print(
                    f"| {step} | {1e3 * ours:.2f} | {bench.nbytes / ours / 1e9:.1f} | {ours / copy:.2f} |", flush=True
                )


if __name__ == "__main__":
    main()
