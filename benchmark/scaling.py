"""Estimates for docs/scaling.md: arithmetic on stated sizes and speeds. Nothing here is measured."""

from typing import NamedTuple

GB = 1e9
GPU_BYTES, GPUS_PER_NODE = 80 * GB, 8
RESERVE = 0.1  # As in liveweights.server.assembly.
# Bytes a second.
HBM, PCIE, FABRIC, TCP, RING, STORE, SCAN = (speed * GB for speed in (3000, 50, 50, 3, 10, 2, 2))
DELTA = 0.01
GPU_COUNTS = (8, 64, 256, 1024)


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
        "NCCL between nodes (400 Gbit/s)": FABRIC,
        "Shared-memory ring": RING,
        "TCP out of the trainer, all streams together": TCP,
        "Store to one server": STORE,
        "Finding the changed elements": SCAN,
    }
    return table(["Link or step", "Assumed speed"], [(name, f"{speed / GB:,g} GB/s") for name, speed in speeds.items()])


def memory():
    def row(layout):
        fits = layout.left > 0
        return (
            layout.name,
            layout.tp,
            size(layout.shard),
            size(layout.left) if fits else "does not fit",
            f"{1 - RESERVE - layout.shard / GPU_BYTES:.2f}" if fits else "",
            # An exchange is three copies, each a read and a write. With the host, two of them cross PCIe.
            duration(6 * layout.shard / HBM) if fits else "",
            size(layout.on_host),
            duration(2 * layout.shard / PCIE + 2 * layout.shard / HBM),
        )

    header = ["Model", "TP", "Weights a GPU", "Device shadow: left for KV", "`--mem-fraction-static` under", "Pause"]
    return table([*header, "Host shadow: pinned a node", "Pause"], map(row, LAYOUTS))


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

    header = ["Model", "TP", "GPUs", "Servers", "NCCL: sent", "Time", "TCP: sent", "Time", "TCP, delta: sent", "Time"]
    return table(header, [row(layout, gpus) for layout in USUAL for gpus in GPU_COUNTS if gpus >= layout.tp])


def trainer():
    rows = [
        (name, duration(nbytes / RING), size(nbytes), size(2 * nbytes), duration(nbytes / STORE))
        for name, nbytes in MODELS.items()
    ]
    header = ["Model", "Update through the ring", "One host copy", "A `Fleet` without a store", "Joining from a store"]
    return table(header, rows)


TABLES = (assumptions, memory, transfer, trainer)


def main():
    print("\n\n".join(make() for make in TABLES))


if __name__ == "__main__":
    main()
