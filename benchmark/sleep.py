"""Sleep and wake: the memory that goes back, the time until the next token, and growth over 100 cycles."""

import json
import statistics
import time
from pathlib import Path

from benchmark import rig
from benchmark.rig import heading, judge, ms, show
from liveweights import Publisher

KV_TOKENS = 2048
CYCLES = 100


def fill_the_cache(url):
    """Untouched pages of the KV cache are not in memory, so there would be nothing to return."""
    prompts = [[first] * (KV_TOKENS // 16 - 2) for first in range(3, 19)]
    rig.call(url, "/generate", input_ids=prompts, sampling_params={"max_new_tokens": 1})


def kv_bytes(path):
    config = json.loads(Path(path, "config.json").read_text())
    head = config["hidden_size"] // config["num_attention_heads"]
    return KV_TOKENS * config["num_hidden_layers"] * config["num_key_value_heads"] * head * 2 * 2


def main():
    path, versions = rig.smollm()
    flags = [f"--max-total-tokens={KV_TOKENS}", "--enable-memory-saver"]
    heading("Sleep and wake")
    started = time.perf_counter()
    with rig.servers(path, *flags, ours=0) as (stock,):
        expected = rig.generate(stock.url, 1)
        restart = time.perf_counter() - started

    with rig.servers(path, *flags, stock=0) as (server,), Publisher(server.url) as publisher:
        fill_the_cache(server.url)
        held, before = rig.nbytes(versions[0]) + kv_bytes(path), rig.pss(server)
        publisher.sleep()
        returned = before - rig.pss(server)
        label = f"returned, {returned / 1e6:.0f} of {held / 1e6:.0f} MB of weights and KV"
        judge(label, returned / held, at_least=0.9, form="{:.0%}")
        publisher.wake()

        def cycle():
            publisher.sleep()
            publisher.wake()
            publisher.publish(versions[0])
            published = time.perf_counter()
            assert rig.generate(server.url, 1) == expected
            prefills.append(time.perf_counter() - published)

        prefills = []
        times, first = [rig.seconds(cycle)], rig.pss(server)
        times += [rig.seconds(cycle) for _ in range(CYCLES - 1)]
        show("a restart of stock, until the first token", f"{restart:.1f} s")
        took = statistics.median(times)
        judge(f"sleep, wake and reload, until the first token, {ms(took)}", restart / took, at_least=50, form="{:.0f}x")
        show("of which the request for that token", ms(statistics.median(prefills)))
        label = f"memory after {CYCLES} cycles, against {first / 1e6:.0f} MB after the first"
        judge(label, rig.pss(server) / first - 1, at_most=0.02, form="{:+.1%}")


if __name__ == "__main__":
    main()
