"""Shard to shard against gathering and broadcasting, from FSDP2 ranks to a real server's TP ranks.

It runs in a network namespace of its own, which needs `unshare` and iproute2. There each rank gets a link of its own:
its sockets share one token bucket on the way out of the loopback device, and another on the way in.
"""

import ctypes
import gc
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from benchmark import rig
from benchmark.gather_memory import resident
from benchmark.rig import heading, judge, ms, show
from liveweights import Publisher
from liveweights.transport.direct import BUCKET_BYTES
from tests.gather import wrappers
from tests.gather.ranks import Ranks
from tests.models import make_model
from tests.server.harness import Server, Version

ROUNDS = 3
WIDTH = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, "num_key_value_heads": 4}
LAYERS = {2: 16, 4: 8}
"""By the number of ranks on each side."""
LINK = "rate 1gbit burst 128kb cburst 128kb quantum 65536"

_held = {}
"""On a trainer rank: its model and its publishers."""


def config_for(size):
    return WIDTH | {"num_hidden_layers": LAYERS[size], "vocab_size": 8192}


def prepare(url):
    _held["model"] = wrappers.fsdp2(make_model("llama", 1, **config_for(dist.get_world_size())))
    _held.update({transport: Publisher(url, transport, delta=False) for transport in ("direct", "broadcast")})
    # Code that is loaded on first use is no part of the memory. Buckets, groups and routes are, so they are dropped.
    with Publisher(url, "direct") as publisher:
        publisher.publish(_held["model"], partial=True, keep=lambda name: ".layers.0." in name)


def publish(transport):
    dist.barrier()
    return _held[transport].publish(_held["model"])


def first_publish():
    """Its receipt, and how far it raised the resident memory at its peak."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    return publish("direct"), resident("VmHWM") - before


def shape_links(pids):
    """Hold each of these processes to 1 Gbit/s in each direction, on the connections that it has by now."""
    lines = ["qdisc add dev lo ingress"]
    lines += ["filter add dev lo parent ffff: protocol ip u32 match u32 0 0 action mirred egress redirect dev ifb0"]
    for device, end in (("lo", "sport"), ("ifb0", "dport")):
        lines += [f"qdisc add dev {device} root handle 1: htb"]
        for number, pid in enumerate(pids, 1):
            lines += [f"class add dev {device} parent 1: classid 1:{number} htb {LINK}"]
            for port in {each.laddr.port for each in psutil.Process(pid).net_connections("tcp")}:
                match = f"match ip {end} {port} 0xffff"
                lines += [f"filter add dev {device} parent 1: prio 1 protocol ip u32 {match} flowid 1:{number}"]
    subprocess.run("ip link add ifb0 type ifb && ip link set ifb0 up", shell=True, check=True)
    subprocess.run(["tc", "-batch", "-"], input="\n".join(lines), text=True, check=True)


def measure(size, folder):
    old = Version(Path(folder, f"old-{size}"), "llama", 0, **config_for(size))
    new = make_model("llama", 1, **config_for(size)).state_dict()
    share = rig.nbytes(new) / size
    heading(f"{size} FSDP2 ranks to {size} TP ranks, a model of {rig.nbytes(new) / 1e6:.0f} MB")
    server = Server(old, f"--tp-size={size}", env={"LIVEWEIGHTS_TIMEOUT": "120"})
    with Ranks(size) as ranks, server, server.publisher() as checker:
        ranks.run(prepare, server.url)
        receipts, extras = zip(*ranks.run(first_publish), strict=True)
        assert checker.verify(new) == []
        for label, counts in (("sent", receipts[0].sent_by_rank), ("received", receipts[0].received_by_rank)):
            worst = max(abs(count / share - 1) for count in counts)
            judge(f"bytes {label} by a rank, furthest from its share", worst, at_most=0.1, form="{:.2%}")
        buckets = max(extras) / BUCKET_BYTES["cpu"]
        judge(f"extra memory on a trainer rank, {max(extras) / 2**20:.0f} MiB, in buckets", buckets, at_most=2)
        if size < 4:
            return
        ranks.run(publish, "broadcast")
        shape_links([*(process.pid for process in ranks.processes), *server.process.pids()])
        took = rig.race({way: lambda _, way=way: ranks.run(publish, way) for way in ("broadcast", "direct")}, ROUNDS)
        show("at 1 Gbit/s a link, gathering and broadcasting", ms(took["broadcast"]))
        show("at 1 Gbit/s a link, shard to shard", ms(took["direct"]))
        show("a rank's share at that rate", ms(share * 8e-9))
        judge("against gathering and broadcasting", took["broadcast"] / took["direct"], at_least=3)


def main():
    if sys.argv[1:] != ["inside"]:
        inside = [
            "sh",
            "-c",
            'ip link set lo up && exec "$@"',
            "sh",
            sys.executable,
            "-m",
            "benchmark.direct",
            "inside",
        ]
        subprocess.run(["unshare", "--map-root-user", "--net", *inside], check=True)
        return
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for size in LAYERS:
            measure(size, folder)


if __name__ == "__main__":
    main()
