"""One stream of an update, to the servers that share a channel."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, Future
from typing import NamedTuple

from liveweights.core.tensors import Patch
from liveweights.errors import LiveWeightsError
from liveweights.protocol import Publish, Receipt, RingSource, StreamSource
from liveweights.trainer.channels import Channel, Targets
from liveweights.trainer.client import Server
from liveweights.transport.frames import Outgoing, Packer
from liveweights.transport.groups import GroupBroken


class Delivered(NamedTuple):
    answers: dict[Server, Receipt | LiveWeightsError]
    bytes_sent: int


def deliver(
    channel: Channel,
    targets: Targets,
    pool: Executor,
    request: Callable[[RingSource | StreamSource], Publish],
    items: Iterable[Outgoing | Patch],
    claim: Callable[[], str | None],
) -> Delivered:
    """Returns each server's answer. An error on this side is raised, once the servers have dropped the update."""
    calls: dict[Server, Future[Receipt]] = {}

    def ask(sources: Mapping[Server, RingSource | StreamSource]) -> Callable[[], list[Server]]:
        calls.update(
            {s: pool.submit(s.call, "/publish_weights", request(source), Receipt) for s, source in sources.items()}
        )
        return waiting

    def waiting() -> list[Server]:
        return [server for server, call in calls.items() if not call.done()]

    try:
        with channel.open(targets, ask) as sink:
            packer = Packer(sink)
            try:
                for item in items:
                    if not waiting():
                        packer.give_up("Every server has refused.")
                        break
                    packer.add(item)
                else:
                    packer.finish(claim())
            except GroupBroken:
                raise
            except BaseException as error:
                with contextlib.suppress(GroupBroken):
                    packer.give_up(repr(error))
                raise
    finally:
        answers = {server: _answer(call) for server, call in calls.items()}
    return Delivered(answers, sink.bytes_sent)


def _answer(call: Future[Receipt]) -> Receipt | LiveWeightsError:
    try:
        return call.result()
    except LiveWeightsError as error:
        return error
