"""Stock's routes, called as stock clients call them, on stock SGLang and with the plugin's checks."""

import contextlib
import tempfile

from safetensors.torch import save_file

from benchmark import rig
from benchmark.rig import heading, judge, ms
from tests.server.senders import BroadcastSender, TensorSender, buckets, succeeded, transaction

ROUNDS, BUCKETS = 7, (1, 100)
SENDERS = {
    "tensor": TensorSender,
    "flattened tensor": lambda url: TensorSender(url, flattened=True),
    "broadcast": BroadcastSender,
}


def compare(label, stock, ours, at_most=0.1):
    took = rig.race({"stock": stock, "ours": ours}, ROUNDS)
    line = f"{label}: {ms(took['ours'])} against {ms(took['stock'])}"
    judge(line, took["ours"] / took["stock"] - 1, at_most=at_most, form="{:+.0%}")


def sending(sender, parts, frame):
    def update(_):
        with frame(sender.url):
            for part in parts:
                succeeded(sender.send(part, flush_cache=False))

    return update


@contextlib.contextmanager
def pause(url):
    """As slime, AReaL and verl frame an update. With the plugin it is one transaction, which the continue commits."""
    rig.call(url, "/pause_generation")
    yield
    rig.call(url, "/continue_generation")


@contextlib.contextmanager
def pause_and_transaction(url):
    with pause(url), transaction(url):
        yield


def main():
    path, (_, tensors) = rig.smollm()
    heading("Stock's routes. Stock takes buckets only between begin and end, which most clients leave out")
    with rig.servers(path) as (theirs, ours), tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        save_file(tensors, f"{folder}/model.safetensors")

        def loading(url):
            return lambda _: rig.call(url, "/update_weights_from_disk", model_path=folder, flush_cache=False)

        compare("disk", loading(theirs.url), loading(ours.url))
        for route, sender in SENDERS.items():
            with sender(theirs.url) as to_stock, sender(ours.url) as to_us:
                for count in BUCKETS:
                    parts = buckets(rig.cloned(tensors), count)
                    # A race for each kind of client, since a begin that follows a lone bucket reads the weights first.
                    label, stock = f"{route} in {count}", sending(to_stock, parts, transaction)
                    compare(label, stock, sending(to_us, parts, transaction))
                    compare(f"{label}, no begin", stock, sending(to_us, parts, contextlib.nullcontext))
                    stock = sending(to_stock, parts, pause_and_transaction)
                    compare(f"{label}, pause to continue", stock, sending(to_us, parts, pause), at_most=0)
        assert rig.generate(ours.url, 4) == rig.generate(theirs.url, 4)


if __name__ == "__main__":
    main()
