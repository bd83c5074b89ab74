"""A pull of an MoE's 11,000 tensors from S3, against downloading the same files whole.

Both go through one proxy on loopback, which adds 20 ms to each request.
"""

import tempfile
from pathlib import Path

import fsspec
import torch

from benchmark import rig
from benchmark.rig import heading, judge, ms, show
from benchmark.scale import random_versions
from liveweights import Publisher, Store
from liveweights.adapters.process import ServerProcess
from tests.store import s3

ROUNDS = 5
DELAY = 0.02


def measure(folder, options, proxy):
    versions = random_versions(folder / "model", "qwen3_moe")
    env = rig.ONE_THREAD | s3.environment(proxy.options)
    with ServerProcess(str(folder / "model"), "--max-total-tokens=4096", env=env) as server:
        # A store for each version, so that no pull finds deltas to take.
        urls = [f"s3://weights/{index}" for index in range(2)]
        for url, tensors in zip(urls, versions, strict=True):
            Store(url, options).publish(tensors, "1")
        files, requests = fsspec.filesystem("s3", **proxy.options), {}

        def download(round):
            files.invalidate_cache()
            with tempfile.TemporaryDirectory() as local:
                files.get(urls[round % 2], local, recursive=True)
            requests["download"] = len(proxy.take())

        def pull(round):
            assert not publisher.pull("1", urls[round % 2]).delta
            requests["pull"] = len(proxy.take())

        with Publisher(server.url) as publisher:
            took = rig.race({"download": download, "pull": pull}, ROUNDS)
            assert publisher.verify(versions[ROUNDS % 2]) == []
    size = rig.nbytes(versions[0])
    heading(
        f"{len(versions[0]):,} tensors, {size / 1e6:.0f} MB, on S3 with {DELAY * 1000:.0f} ms added to each request"
    )
    show(f"s3fs downloads the files whole, in {requests['download']} requests", ms(took["download"]))
    show(f"a server pulls them, until served, in {requests['pull']} requests", ms(took["pull"]))
    judge("a pull against the download", took["pull"] / took["download"], at_most=2)


def main():
    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory() as folder,
        s3.seaweedfs(Path(folder)) as options,
        s3.Proxy(options, DELAY) as proxy,
    ):
        measure(Path(folder), options, proxy)


if __name__ == "__main__":
    main() if s3.WEED else print(f"\nThe bucket benchmark {s3.NO_WEED}")
