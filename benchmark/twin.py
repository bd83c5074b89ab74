"""The twin's memory, on a server that quantizes bf16 weights to FP8 itself. It should not grow with depth."""

import tempfile
from pathlib import Path

import torch

from benchmark import rig
from benchmark.journal import stepped
from benchmark.quantized import write_folders
from benchmark.rig import heading, judge, ms, show
from benchmark.update import disturb
from liveweights import Publisher
from liveweights.adapters.process import ServerProcess

# Freed tensors go back to the system at once, so that the peak is what is in use. A shadow would be counted too.
ENVIRONMENT = rig.ONE_THREAD | {"LIVEWEIGHTS_SHADOW": "journal", "MALLOC_MMAP_THRESHOLD_": "65536"}
DEPTHS = (4, 16)


def measure(layers):
    with tempfile.TemporaryDirectory() as root:
        path, _, (tensors, _) = write_folders(Path(root), layers)
        layer = rig.nbytes({name: tensor for name, tensor in tensors.items() if ".layers.0." in name})
        heading(
            f"{layers} layers of {layer / 1e6:.0f} MB in bf16, with --quantization fp8 and 1% of the values changed"
        )
        versions = [stepped(tensors), tensors]
        with (
            ServerProcess(path, "--quantization=fp8", "--max-total-tokens=4096", env=ENVIRONMENT) as server,
            Publisher(server.wait_ready().url) as publisher,
        ):
            rig.generate(server.url, 1)
            before = rig.anonymous(server)
            with rig.Peak(lambda: rig.anonymous(server)) as peak:
                receipt = publisher.publish(versions[0])
            assert receipt.staging == "loader" and publisher.verify(versions[0]) == []
            extra = peak.value - before - receipt.journal.nbytes - receipt.journal.spilled_bytes
            label = f"extra memory at the peak beside the journal, {extra / 1e6:.0f} MB, in layers"
            judge(label, extra / layer, at_most=2, form="{:.2f}")
            show("from the trainer until served, on an idle server", ms(receipt.seconds))
            show("commit pause", ms(receipt.pause_seconds))
            if layers == min(DEPTHS):  # A CPU dequantizes every weight at every step.
                busy = disturb(server.url, publisher.publish, versions[::-1], 3)
                step = busy.tokens[1] - busy.tokens[0]
                show(f"longest extra wait for a token, with a decode step of {ms(step)}", ms(busy.extra_wait))


def main():
    torch.set_num_threads(1)
    for layers in DEPTHS:
        measure(layers)


if __name__ == "__main__":
    main()
