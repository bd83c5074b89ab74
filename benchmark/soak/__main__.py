"""`python -m benchmark.soak`. Exits with 1 if an answer is wrong or lost, or if anything grows."""

import os
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

import matplotlib.pyplot as plt
import psutil
import torch
import typer
from rich.progress import track

from benchmark.rig import OUT, heading, show
from benchmark.soak import referee
from benchmark.soak.actions import Trainer
from benchmark.soak.legs import LEGS

SAMPLES = 100
# How much more of each the last quarter of the run may hold than the second.
SLACK = {"memory, MB": 10, "descriptors": 4, "threads": 4, "files in /dev/shm": 0}


def sample(server):
    processes = list(map(psutil.Process, server.process.pids()))
    # Anonymous memory. Whether a library's pages count as private depends on what else the machine runs.
    memory = sum(info.rss - info.shared for info in (p.memory_info() for p in processes))
    descriptors, threads = sum(p.num_fds() for p in processes), sum(p.num_threads() for p in processes)
    return memory / 1e6, descriptors, threads, len(os.listdir("/dev/shm"))


def run(leg, folder, updates, random):
    server, versions = leg.server, leg.versions
    done, samples = Counter(), []
    with server, Trainer(server, folder / "store", leg.adapters, random) as trainer:
        trainer.adapter_swap(None)
        load = referee.Load(server)
        # Each action runs once before chance takes over, so that a short run meets them all.
        first_updates, first_mishaps = list(trainer.updates), list(trainer.mishaps)
        try:
            for step in track(range(updates), "Updating"):
                version, other = random.sample(versions, 2)
                actions = [first_updates.pop() if first_updates else trainer.choose(trainer.updates)]
                label = f"{step}/{version.label}"
                actions[0](version, label)
                if first_mishaps or random.random() < 0.3:
                    actions.append(first_mishaps.pop() if first_mishaps else trainer.choose(trainer.mishaps))
                    actions[1](other)
                assert (trainer.publisher.status().version, trainer.publisher.verify(version.tensors)) == (label, [])
                done.update(action.__name__ for action in actions)
                if step % max(1, updates // SAMPLES) == 0:
                    samples.append((step, *sample(server)))
        except BaseException:
            print(server.process.log()[-5000:])
            raise
        finally:
            answers = load.stop()
    return done + trainer.races, referee.judge(answers, leg.models, leg.tolerance, trainer.outages), samples


def draw(steps, series, file):
    figure, panels = plt.subplots(len(series), sharex=True, figsize=(8, 6), layout="constrained")
    for panel, (name, values) in zip(panels, series.items(), strict=True):
        panel.plot(steps, values)
        panel.set(ylabel=name, ylim=(min(values) - SLACK[name] - 1, max(values) + SLACK[name] + 1))
    panels[-1].set_xlabel("updates")
    OUT.mkdir(exist_ok=True)
    figure.savefig(file, dpi=100)


def soak(make_leg, updates, seed):
    """Returns what went wrong."""
    heading(f"{updates} updates: {make_leg.__name__.replace('_', ' ')}")
    with tempfile.TemporaryDirectory() as folder:
        done, verdicts, samples = run(make_leg(Path(folder)), Path(folder), updates, Random(seed))
    for title, counts in (("Done", done), ("Answers", verdicts)):
        heading(title)
        for name, count in counts.most_common():
            show(name, count)
    steps, *columns = zip(*samples, strict=True)
    series, quarter = dict(zip(SLACK, columns, strict=True)), len(steps) // 4
    draw(steps, series, file := OUT / f"soak-{make_leg.__name__}.png")
    heading(f"The server's medians in the second quarter and in the last, drawn in {file}")
    faults = [f"{verdicts[verdict]} answers are {verdict}" for verdict in ("wrong", "lost") if verdicts[verdict]]
    for name, values in series.items():
        early, late = statistics.median(values[quarter : 2 * quarter]), statistics.median(values[-quarter:])
        show(name, f"{early:.0f}, {late:.0f}")
        faults += [f"{name} grew"] * (late > early + SLACK[name])
    return faults


def main(updates: int = 1000, seed: int = 0):
    torch.set_num_threads(1)
    faults = [fault for make_leg in LEGS for fault in soak(make_leg, updates // len(LEGS), seed)]
    sys.exit("; ".join(faults) or 0)


if __name__ == "__main__":
    typer.run(main)
