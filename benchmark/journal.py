"""The journal, when 1% of the values change: its memory and its pause, beside a shadow at fixed addresses."""

import statistics

import torch

from benchmark import rig
from benchmark.rig import heading, judge, ms, show
from liveweights import Publisher
from liveweights.adapters.process import ServerProcess

ROUNDS = 9
SHARE = 0.01


def stepped(tensors):
    """As an RL step leaves them: some values, anywhere, move to the next one."""
    generator, moved = torch.Generator().manual_seed(0), rig.cloned(tensors)
    for tensor in moved.values():
        places = torch.randint(tensor.numel(), [round(tensor.numel() * SHARE)], generator=generator)
        tensor.view(torch.int16).view(-1)[places] ^= 1
    return moved


def measure(path, versions, shadow):
    """The median time and pause of an update, and the most memory that the server takes for one."""
    env = rig.ONE_THREAD | {"LIVEWEIGHTS_SHADOW": shadow, "LIVEWEIGHTS_COMMIT": "copy"}
    with ServerProcess(path, env=env) as server, Publisher(server.wait_ready().url) as publisher:
        rig.generate(server.url, 2)
        before, receipts, peak = rig.anonymous(server), [], 0
        for _ in range(ROUNDS):
            receipts.append(publisher.publish(versions[1]))
            # Most is held once an update has been staged beside the last one's rollback.
            with rig.Peak(lambda: rig.anonymous(server)) as watched:
                publisher.publish(versions[0])
            peak = max(peak, watched.value - before)
        publisher.publish(versions[1])
        publisher.rollback()
        assert publisher.verify(versions[0]) == []
    seconds, pause = (
        statistics.median(getattr(each, name) for each in receipts) for name in ("seconds", "pause_seconds")
    )
    return seconds, pause, peak, receipts[-1].journal


def main():
    torch.set_num_threads(1)
    path, (tensors, _) = rig.smollm()
    versions, size = [tensors, stepped(tensors)], rig.nbytes(tensors)
    memcpy = rig.memcpy_seconds(size)
    heading(f"{size / 1e6:.0f} MB at fixed addresses, {SHARE:.0%} of the values changed. A memcpy takes {ms(memcpy)}")
    seconds, pause, peak, _ = measure(path, versions, "host")
    show("a shadow: from the trainer until served", ms(seconds))
    show(f"  its pause, {ms(pause)}, in memcpys", f"{pause / memcpy:.2f}")
    show(f"  its extra memory, {peak / 1e6:.0f} MB", f"{peak / size:.1%}")
    seconds, pause, peak, journal = measure(path, versions, "journal")
    show("the journal: from the trainer until served", ms(seconds))
    judge(f"  its pause, {ms(pause)}, in memcpys", pause / memcpy, at_most=0.4, form="{:.2f}")
    judge(f"  its extra memory at the peak, {peak / 1e6:.0f} MB", peak / size, at_most=0.1, form="{:.1%}")
    show(f"  what it holds: {journal.words} words", f"{(journal.nbytes + journal.spilled_bytes) / size:.1%}")


if __name__ == "__main__":
    main()
