"""The tables of docs/scaling.md: real routes, and arithmetic on stated sizes and speeds. Nothing here is measured."""

from typing import NamedTuple

import numpy as np

from benchmark import trillion
from liveweights.core.routes import Routes
from liveweights.transport.direct import BUCKET_BYTES, PIECES_IN_A_BUFFER
from liveweights.worker.journal import ENTRY_BYTES

GB = 1e9
GPU_BYTES, GPUS_PER_NODE = 80 * GB, 8
RESERVE = 0.1  # As in liveweights.worker.room.
# Bytes a second.
HBM, PCIE, FABRIC, TCP, RING, STORE, SCAN = (speed * GB for speed in (3000, 50, 50, 3, 10, 2, 2))
# A second.
WORDS, PIECES = 5e9, 20_000
DELTA = 0.01
GPU_COUNTS = (8, 64, 1024)


class Layout(NamedTuple):
    name: str
    nbytes: float
    tp: int

    @property
    def shard(self):
        return self.nbytes / self.tp

    @property
    def left(self):
        """For the KV cache and CUDA graphs, beside a device shadow."""
        return GPU_BYTES * (1 - RESERVE) - 2 * self.shard

    @property
    def on_host(self):
        return self.shard * GPUS_PER_NODE


MODELS = {"8B": 16 * GB, "70B": 140 * GB, "1T": 2000 * GB}
LAYOUTS = [
    Layout(name, MODELS[name], tp)
    for name, sizes in {"8B": (1,), "70B": (2, 4, 8), "1T": (32, 64, 128)}.items()
    for tp in sizes
]
USUAL = [layout for layout in LAYOUTS if (layout.name, layout.tp) in {("8B", 1), ("70B", 8), ("1T", 64)}]


def size(nbytes):
    return f"{nbytes / 1e12:.3g} TB" if nbytes >= 1e12 else f"{nbytes / GB:.3g} GB"


def duration(seconds):
    if seconds < 0.1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 600:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def assumptions():
    speeds = {
        "GPU memory": HBM,
        "GPU to pinned host memory, each way": PCIE,
        "Each GPU's link between nodes (400 Gbit/s)": FABRIC,
        "Shared-memory ring": RING,
        "TCP out of the trainer, all streams together": TCP,
        "Store to one server": STORE,
        "Finding the changed elements": SCAN,
    }
    rows = [(name, f"{speed / GB:,g} GB/s") for name, speed in speeds.items()]
    rows.append(("Exchanging scattered words in GPU memory", f"{WORDS / 1e9:g} billion a second"))
    rows.append(("Python for the pieces of a direct update, on each rank", f"{PIECES:,} a second"))
    return table(["Link or step", "Assumed speed"], rows)


class Load(NamedTuple):
    """For each rank of one side of a direct update."""

    nbytes: np.ndarray
    pieces: np.ndarray


def loads(held, needed):
    """Of the trainer's ranks, and of the servers'."""
    routes, limit = Routes(trillion.model().sizes, held, needed), BUCKET_BYTES["cuda"] // 2 // PIECES_IN_A_BUFFER
    nbytes, pieces = routes.traffic(), [[0] * len(needed) for _ in held]
    for sender, row in enumerate(pieces):
        for names, moves in routes._moves(sender):
            for move in moves:
                row[move.receiver] += len(names) * -(-move.region.nbytes // limit)
    return [Load(nbytes.sum(axis), np.sum(pieces, axis)) for axis in (1, 0)]


def direct():
    def row(trainer, server):
        sides = loads(trillion.TRAINERS[trainer](), trillion.SERVERS[server]())
        nbytes, pieces = (max(each.max() for each in field) for field in zip(*sides, strict=True))
        busiest = (f"{size(side.nbytes.max())} ({side.nbytes.max() / side.nbytes.mean():.2f})" for side in sides)
        return trainer, server, *busiest, f"{pieces:,}", duration(nbytes / FABRIC), duration(pieces / PIECES)

    header = ["Trainer", "Servers", "Sent", "Received", "Pieces", "Estimate: link", "Estimate: Python"]
    return table(header, [row(trainer, server) for trainer in trillion.TRAINERS for server in trillion.SERVERS])


def growth():
    def row(ep, ranks, servers):
        """Each further server takes the same again from every trainer rank."""
        model = trillion.model()
        sent, received = (side.nbytes.max() for side in loads(model.megatron(ep, 2), model.sharded(ranks, ranks, 8)))
        times = (duration(nbytes / FABRIC) for nbytes in (max(sent * servers, received), sum(model.sizes.values())))
        return ep * trillion.STAGES, f"{servers} of EP {ranks}", size(sent * servers), size(received), *times

    header = ["Trainer ranks", "Servers", "Sent", "Received", "Estimate: direct", "Estimate: gathered"]
    return table(header, [row(*each) for each in ((4, 64, 1), (16, 64, 1), (16, 128, 1), (16, 128, 8), (32, 128, 8))])


def journal():
    def row(layout):
        words = layout.shard / 2 * DELTA
        nbytes = words * ENTRY_BYTES
        return layout.name, layout.tp, size(layout.shard), size(nbytes), size(4 * nbytes), duration(words / WORDS)

    header = ["Model", "TP", "Weights a GPU", "Journal", "Free memory that it needs", "Estimate: pause"]
    return table(header, map(row, LAYOUTS))


def shadow():
    def row(layout):
        fits = layout.left > 0
        return (
            layout.name,
            layout.tp,
            f"under {1 - RESERVE - layout.shard / GPU_BYTES:.2f}" if fits else "does not fit",
            # An exchange is three copies, each a read and a write. With the host, two of them cross PCIe.
            duration(6 * layout.shard / HBM) if fits else "",
            size(layout.on_host),
            duration(2 * layout.shard / PCIE + 2 * layout.shard / HBM),
        )

    header = ["Model", "TP", "On the device: `--mem-fraction-static`", "Estimate: pause"]
    return table([*header, "On the host: pinned a node", "Estimate: pause"], map(row, LAYOUTS))


def transfer():
    def row(layout, gpus):
        nodes, whole, delta = gpus // GPUS_PER_NODE, layout.nbytes, layout.nbytes * DELTA
        relayed = (
            size(whole * nodes),
            duration(whole * nodes / TCP),
            size(delta * nodes),
            duration(max(whole / SCAN, delta * nodes / TCP)),
        )
        servers = gpus // layout.tp
        # A lone server, and one that spans nodes, is reached by a broadcast.
        is_relayed = layout.tp <= GPUS_PER_NODE and servers > 1
        nccl = size(whole), duration(whole / FABRIC)
        return layout.name, layout.tp, f"{gpus:,}", f"{servers:,}", *nccl, *(relayed if is_relayed else [""] * 4)

    header = ["Model", "TP", "GPUs", "Servers"]
    header += [each for way in ("NCCL", "TCP", "TCP, delta") for each in (f"{way}: sent", "Estimate")]
    return table(header, [row(layout, gpus) for layout in USUAL for gpus in GPU_COUNTS if gpus >= layout.tp])


def trainer():
    rows = [(name, duration(nbytes / RING), size(nbytes), duration(nbytes / STORE)) for name, nbytes in MODELS.items()]
    header = ["Model", "Estimate: through the ring", "One host copy", "Estimate: joining from a store"]
    return table(header, rows)


TABLES = (assumptions, journal, shadow, transfer, trainer)
ROUTED_TABLES = (direct, growth)


def main():
    print("\n\n".join(make() for make in (*ROUTED_TABLES, *TABLES)))


if __name__ == "__main__":
    main()
