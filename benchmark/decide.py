"""Simulated: how the time to decide grows with the number of servers.

The servers are stand-ins, with the real core and routes on a toy model. They share this machine's cores with the
publisher, so their work adds up here, where in a real fleet it would overlap.
"""

import contextlib
import resource
import statistics
import time

from benchmark.rig import heading, judge, ms, show
from liveweights import Publisher
from liveweights.trainer.client import Server
from tests import toy
from tests.trainer.processes import Nursery

SIZES, IN_A_PROCESS, ROUNDS = (4, 16, 64, 256), 16, 5


class Timed(Server):
    def __init__(self, url):
        super().__init__(url)
        self.answered = {}

    def call(self, path, body, reply, timeout=None):
        answer = super().call(path, body, reply, timeout)
        self.answered[path] = time.perf_counter()
        return answer


def update(publisher, weights):
    """Seconds from the last vote to the last commit, and for the whole update."""
    receipt = publisher.publish(weights)
    assert {status.digest for status in publisher.statuses().values()} == {receipt.digest}
    voted, committed = (
        max(server.answered[path] for server in publisher.servers)
        for path in ("/publish_weights", "/commit_weight_update")
    )
    return committed - voted, receipt.seconds


def main():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.ExitStack() as stack:
        nursery = stack.enter_context(contextlib.closing(Nursery()))
        hosts = [nursery.fork("servers", count=IN_A_PROCESS, quiet=True) for _ in range(max(SIZES) // IN_A_PROCESS)]
        # Every size is spread over as many processes as it can be.
        urls = [url for row in zip(*(host.url.split() for host in hosts), strict=True) for url in row]
        fleets = {size: stack.enter_context(Publisher([Timed(url) for url in urls[:size]])) for size in SIZES}
        rounds = [{size: update(fleets[size], toy.weights(seed)) for size in SIZES} for seed in range(ROUNDS + 1)]
    for column, what in enumerate(["to decide, from the last vote to the last commit", "for a whole update"]):
        took = {size: statistics.median(each[size][column] for each in rounds[1:]) for size in SIZES}
        heading(f"Simulated: time {what}")
        for size, seconds in took.items():
            show(f"{size} stand-ins ({ms(seconds / size)} each)", ms(seconds))
        if not column:
            few, many = SIZES[0], SIZES[-1]
            judge(f"growth from {few} to {many}", took[many] / took[few], at_most=many / few, form="{:.1f}x")


if __name__ == "__main__":
    main()
