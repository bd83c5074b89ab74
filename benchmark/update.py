"""One server's update against stock's: its time, the wait for a token, the pause, `verify`, memory and decoding."""

import itertools
import statistics
import time
from typing import NamedTuple

import matplotlib.pyplot as plt

from benchmark import rig
from benchmark.rig import heading, judge, ms, show
from benchmark.stock import Stock
from liveweights import Publisher


class Disturbance(NamedTuple):
    """One update during generation. Times count from its start."""

    extra_wait: float
    seconds: float
    tokens: list[float]


def disturb(url, update, versions, rounds):
    """The update with the median extra wait: its longest gap between tokens, less the usual gap just before."""
    results = []
    with rig.Stream(url) as stream:
        for round in range(rounds):
            stream.wait(6)
            first, started = len(stream.times), time.perf_counter()
            seconds = rig.seconds(update, versions[round % 2])
            stream.wait(3)
            tokens = [moment - started for moment in stream.times[first - 6 :]]
            gaps = [later - earlier for earlier, later in itertools.pairwise(tokens)]
            results.append(Disturbance(max(gaps[5:]) - statistics.median(gaps[:5]), seconds, tokens))
    return sorted(results)[rounds // 2]


def compare(path, versions, rounds, *flags, stock_ways=None, timeline=None, memcpys=None):
    size = rig.nbytes(versions[0])
    memcpy = rig.memcpy_seconds(size)  # Later there may be no room for two more copies.
    with (
        rig.servers(path, *flags) as (theirs, ours),
        Stock(theirs.url) as stock,
        Publisher(ours.url, transport="shm") as shm,
        Publisher(ours.url, transport="broadcast", delta=False) as broadcast,
    ):
        stock_ways = {f"stock by {name}": stock.ways[name] for name in stock_ways or stock.ways}
        pauses, before = [], rig.pss(ours)
        our_ways = {
            "liveweights by shared memory": lambda tensors: pauses.append(shm.publish(tensors).pause_seconds),
            "liveweights by broadcast": broadcast.publish,
        }
        ways = stock_ways | our_ways

        heading(f"{size / 1e6:.0f} MB in {len(versions[0])} tensors: from the trainer until served, on an idle server")
        idle = rig.race({name: lambda round, way=way: way(versions[round % 2]) for name, way in ways.items()}, rounds)
        extra = rig.pss(ours) - before
        assert shm.verify(versions[rounds % 2]) == [] and rig.generate(ours.url, 4) == rig.generate(theirs.url, 4)
        for name, seconds in idle.items():
            show(name, ms(seconds))
        _ratios(idle, stock_ways, 3, 1.5)
        if memcpys:
            share = idle["liveweights by shared memory"] / memcpy
            judge(f"shared memory, in memcpys of {ms(memcpy)}", share, at_most=memcpys, form="{:.2f}")

        heading("The longest extra wait for a token (and the update's time), during generation")
        stock.is_generating = True
        busy = {
            name: disturb((ours if name in our_ways else theirs).url, way, versions, rounds)
            for name, way in ways.items()
        }
        for name, result in busy.items():
            show(f"{name} ({ms(result.seconds)})", ms(result.extra_wait))
        _ratios({name: max(result.extra_wait, 1e-4) for name, result in busy.items()}, stock_ways, 4, 3)
        if timeline:
            best = min(stock_ways, key=busy.get)
            draw({name: busy[name] for name in (best, "liveweights by shared memory")}, timeline)

        heading("The rest")
        pause = statistics.median(pauses)
        judge(f"commit pause, {ms(pause)}, in memcpys of {ms(memcpy)}", pause / memcpy, at_most=0.1, form="{:.3f}")
        shm.publish(versions[0])
        checks = {
            "stock": lambda _: rig.call(theirs.url, "/weights_checker", action="checksum"),
            "ours": lambda _: shm.verify(versions[0]),
        }
        took = rig.race(checks, rounds)
        label = f"verify, {ms(took['ours'])}, against stock's checksum, {ms(took['stock'])}"
        judge(label, took["stock"] / took["ours"], at_least=3)
        show("extra memory of the server, beyond one shadow", f"{(extra - size) / 1e6:.0f} MB")
        if timeline:
            decoding(theirs.url, ours.url)


def _ratios(times, stock_ways, target, broadcast_target):
    best = min(stock_ways, key=times.get)
    judge(f"shared memory against {best}", times[best] / times["liveweights by shared memory"], at_least=target)
    if "stock by broadcast" in times:
        ratio = times["stock by broadcast"] / times["liveweights by broadcast"]
        judge("broadcast against stock by broadcast", ratio, at_least=broadcast_target)


def decoding(theirs, ours):
    took = rig.race({url: lambda _, url=url: rig.generate(url, 8) for url in (theirs, ours)}, 25)
    label = f"decoding 8 tokens, {ms(took[ours])}, against stock's {ms(took[theirs])}"
    judge(label, took[ours] / took[theirs] - 1, at_most=0.02, form="{:+.1%}")


def draw(results, file):
    figure, axes = plt.subplots(figsize=(9, 2.4), layout="constrained")
    for row, (result, colour) in enumerate(zip(results.values(), ("tab:red", "tab:blue"), strict=True)):
        axes.barh(row, result.seconds * 1000, height=0.6, color=colour, alpha=0.15)
        axes.vlines([moment * 1000 for moment in result.tokens], row - 0.3, row + 0.3, color=colour, linewidth=2)
    labels = [f"{name.replace(', ', ',' + chr(10))}\nextra wait {ms(r.extra_wait)}" for name, r in results.items()]
    axes.set_yticks(range(len(results)), labels)
    axes.set(xlabel="ms from the start of the update (shaded)", title="Each line is a token reaching the client")
    axes.invert_yaxis()
    file.parent.mkdir(exist_ok=True)
    figure.savefig(file, dpi=110)
    print(f"  The timeline is in {file}")


def main():
    compare(*rig.smollm(), 7, timeline=rig.OUT / "timeline.png", memcpys=1.6)


if __name__ == "__main__":
    main()
