"""Deltas against stock's broadcast, over a link held to 1 Gbit/s.

It all runs in a network namespace of its own, whose loopback device is throttled. That needs `unshare` and iproute2.
"""

import subprocess
import sys

import torch

from benchmark import rig
from benchmark.rig import heading, judge, ms, show
from benchmark.stock import Stock
from liveweights import Publisher
from liveweights.transport.disk import Checkpoint

ROUNDS = 5
THROTTLE = "ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 128kb latency 100ms"


def stepped(tensors):
    """With 1% of the values, at random, moved by one step (80%) or two."""
    generator = torch.Generator().manual_seed(0)

    def step(tensor):
        draw = torch.rand(tensor.shape, generator=generator)
        size = (draw < 0.01).short() + (draw < 0.002).short()
        bits, down = tensor.view(torch.int16), torch.rand(tensor.shape, generator=generator) < 0.5
        # Below zero, the bits would be those of a NaN.
        return (bits + torch.where(down & (bits & 0x7FFF > 2), -size, size)).view(tensor.dtype)

    return {name: step(tensor) for name, tensor in tensors.items()}


def measure(path):
    first = rig.cloned(Checkpoint(path).tensors)
    versions, receipts = [first, stepped(first)], []
    heading("Over a link of 1 Gbit/s, with 1% of the values changed: from the trainer until served")
    with (
        rig.servers(path) as (theirs, ours),
        Stock(theirs.url) as stock,
        Publisher(ours.url, transport="broadcast") as publisher,
    ):
        contestants = {
            "stock by broadcast": lambda round: stock.by_broadcast(versions[round % 2]),
            "liveweights": lambda round: receipts.append(publisher.publish(versions[round % 2])),
        }
        took = rig.race(contestants, ROUNDS)
        assert publisher.verify(versions[ROUNDS % 2]) == []
    for name, seconds in took.items():
        show(name, ms(seconds))
    show("sent by liveweights", f"{receipts[-1].bytes_sent / 1e6:.2f} MB")
    judge("against stock", took["stock by broadcast"] / took["liveweights"], at_least=10, form="{:.1f}x")


def main():
    inside = ["sh", "-c", f'{THROTTLE} && exec "$@"', "sh", sys.executable, "-m", "benchmark.link", rig.smollm()[0]]
    subprocess.run(["unshare", "--map-root-user", "--net", *inside], check=True)


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
