"""The groups of the direct transport: one for each server, with all trainer ranks and that server's ranks in it.

A server that fails thus breaks only its own group, and one that joins the fleet leaves the others as they are.
"""

import contextlib
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Literal

import torch
from msgspec.structs import replace
from torch._C._distributed_c10d import TCPStore

from liveweights.errors import Kind, LiveWeightsError, ServerUnavailable
from liveweights.gather import JointCall
from liveweights.protocol import DirectSource, Done, Join
from liveweights.trainer.client import Server, Targets
from liveweights.trainer.decision import Votes
from liveweights.trainer.remote import uses_nccl
from liveweights.transport import direct, tcp
from liveweights.transport.groups import Group, Groups, form_own
from liveweights.transport.threads import spawn

_POLL_SECONDS = 0.001
_ANSWER_SECONDS = 5.0
"""How long a server whose group broke has to say why."""


class Links:
    """Owns one trainer rank's groups and the halves of its bucket, which updates reuse, on the publishing thread."""

    def __init__(self, engine: str) -> None:
        self.groups: dict[str, Group] = {}
        self.buffers: list[torch.Tensor] = []
        self.engine = engine

    def open(self, call: JointCall, joins: Sequence[Join], timeout: float) -> dict[str, str]:
        """Collective. Be in these groups and no others. Returns why any did not form, on whichever rank."""
        self.close([name for name in self.groups if name not in {join.group for join in joins}])
        is_cuda = any(join.backend == "nccl" for join in joins)
        device = torch.device("cuda", torch.cuda.current_device()) if is_cuda else torch.device("cpu")
        if not self.buffers or self.buffers[0].device != device:
            self.buffers = direct.bucket_in_parts(2, device)

        def form(join: Join) -> Group:
            # The store listens before its group is announced, so a refusal means that the server has failed.
            socket.create_connection((join.address, join.port), timeout).close()
            groups = Groups(timeout)
            with torch.cuda.device(device.index if is_cuda else -1):  # A new thread would start on device 0.
                groups.join(join, call.rank, form_own)
            with groups.using(join.group) as group:
                return group

        forming = {join.group: spawn(form, join) for join in joins if join.group not in self.groups}
        wait(forming.values(), timeout)
        failed = {}
        for name, future in forming.items():
            if future.done() and not future.exception():
                direct.attach(group := future.result(), self.engine, call.rank, self.buffers)
                self.groups[name] = group
            else:
                why = future.exception() if future.done() else f"It took over {timeout:g} seconds."
                failed[name] = f"The group did not form on trainer rank {call.rank}. {why}"
        failed = {name: why for theirs in reversed(call.exchange(failed)) for name, why in theirs.items()}
        self.close(list(failed))
        return failed

    def close(self, names: Sequence[str] | None = None) -> None:
        for name in list(self.groups) if names is None else names:
            if group := self.groups.pop(name, None):
                group.close()


class Hosts:
    """Owns, on trainer rank 0, each server's group as it was announced, and the store through which it forms."""

    def __init__(self) -> None:
        self.joins: dict[Server, Join] = {}
        self._stores: dict[Server, TCPStore] = {}
        self._joining: dict[Server, Future[Done]] = {}
        self._is_reading: dict[Server, Callable[[], int]] = {}

    def invite(self, targets: Targets, everywhere: set[str], senders: int, timeout: float) -> None:
        """Keep the groups that are open `everywhere` and on their servers, and have the other servers join new ones."""
        backend: Literal["gloo", "nccl"] = "nccl" if uses_nccl(targets) else "gloo"
        for server, join in list(self.joins.items()):
            is_open = join.group in everywhere and (join.backend, join.rank_offset) == (backend, senders)
            if not (is_open and server in targets and join.group in targets[server].groups):
                self._drop(server)
        for server in (server for server in targets if server not in self.joins):
            store = self._stores[server] = tcp.host_store(server.host, timeout)
            self.joins[server] = join = Join(
                group=f"liveweights-{uuid.uuid4().hex}",
                address=store.host,
                port=store.port,
                rank_offset=senders,
                world_size=senders + targets[server].ranks,
                backend=backend,
                timeout=timeout,
            )
            self._joining[server] = spawn(self._join, server, join, timeout)

    def request(
        self, votes: Votes, failed: dict[str, str], source: DirectSource, timeout: float
    ) -> dict[str, list[bytes]]:
        """Open the transaction on each server. Returns, by group, what each rank needs on those that have begun it."""
        deadline, waiting, needs = time.monotonic() + timeout, {}, {}
        for server, join in self.joins.items():
            joining = self._joining.pop(server, None)
            if joining:  # Its own reason says more than ours.
                wait([joining], min(timeout, _ANSWER_SECONDS) if join.group in failed else timeout)
            if joining and joining.done() and isinstance(error := joining.exception(), LiveWeightsError):
                votes.answer(server, error)
            elif join.group in failed:
                votes.answer(server, ServerUnavailable(f"{server.url}: {failed[join.group]}", Kind.GROUP))
            else:
                waiting[server] = votes.request([server], replace(source, group=join.group))
        self._is_reading = dict(waiting)
        while waiting:
            for server, is_reading in list(waiting.items()):
                join = self.joins[server]
                ranks = range(join.rank_offset, join.world_size)
                keys = [f"{join.group}/{direct.needs_key(source.serial, rank)}" for rank in ranks]
                if self._stores[server].check(keys):
                    needs[server] = self._stores[server].multi_get(keys)
                    for key in keys:
                        self._stores[server].delete_key(key)
                elif time.monotonic() > deadline:
                    message = f"{server.url} did not begin the update in {timeout:g} seconds."
                    votes.answer(server, ServerUnavailable(message, Kind.TIMEOUT))
                elif is_reading():
                    continue
                del waiting[server]
            time.sleep(_POLL_SECONDS if waiting else 0)
        return {join.group: needs[server] for server, join in self.joins.items() if server in needs}

    def give_up(self, votes: Votes, broken: dict[str, str], timeout: float) -> None:
        """Answer for the servers whose groups broke before the last message, if they stay silent. None can commit."""
        deadline = time.monotonic() + min(timeout, _ANSWER_SECONDS)
        for server, is_reading in self._is_reading.items():
            if why := broken.get(self.joins[server].group):
                while is_reading() and time.monotonic() < deadline:
                    time.sleep(10 * _POLL_SECONDS)
                votes.answer(server, ServerUnavailable(f"{server.url} stopped taking the update. {why}", Kind.TIMEOUT))

    def close(self) -> None:
        wait([self._drop(server) for server in list(self.joins)])

    def _drop(self, server: Server) -> Future[Done]:
        """A server that misses this call leaves the group when it next joins one, and finds the store gone."""
        self._stores.pop(server, None)
        self._joining.pop(server, None)
        request = {"group_name": self.joins.pop(server).group}
        return spawn(server.call, "/destroy_weights_update_group", request, Done, _ANSWER_SECONDS)

    def _join(self, server: Server, join: Join, timeout: float) -> Done:
        try:
            return server.call("/join_weight_group", join, Done, timeout)
        except LiveWeightsError:
            with contextlib.suppress(KeyError):
                if self.joins[server] is join:
                    del self._stores[server]  # This ends the trainer ranks' wait for the server's.
            raise
