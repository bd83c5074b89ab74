"""Which servers a fleet has, and which of them are in service."""

import threading
from collections.abc import Callable, Iterable

from liveweights.errors import Conflict, some
from liveweights.fleet.member import RUNNING, SERVING, Member, MemberState, MemberStatus
from liveweights.fleet.slot import Slot, SlotConfig
from liveweights.protocol import Receipt
from liveweights.trainer.client import Server


class Members:
    """Owns a fleet's slots, for all threads of its process.

    After any change to a member, `notify` gives `announce` the servers in service and wakes those waiting on `changed`.
    """

    def __init__(self, config: SlotConfig, announce: Callable[[list[Server]], None]) -> None:
        self.slots: list[Slot] = []
        self.step = 0
        """How many publishes, pulls and rollbacks of the target model or of an adapter the fleet has been through."""
        self.took_last_update: dict[str | None, set[Member]] = {}
        """By adapter, or None for the base: those that took it from the same version, to which a rollback leads."""
        self.changed = threading.Condition()
        self.closed = False
        self._config, self._announce = config, announce

    def that_are(self, *states: MemberState) -> list[Member]:
        return [member for slot in self.slots if (member := slot.member).state in states]

    def statuses(self) -> list[MemberStatus]:
        return [slot.status(self.step) for slot in self.slots]

    def describe(self) -> str:
        """For the error of a call that has waited in vain for a server."""
        lines = []
        for status in self.statuses():
            state = f"{status.lag} behind" if status.lag else status.state
            note = status.error or ("Ray may have no room for it." if status.state == "starting" else "")
            lines.append(f"{status.place.url if status.place else 'a server'} ({state}) {note}".strip())
        return f"The fleet has {some(lines) or 'no servers'}"

    def notify(self) -> None:
        with self.changed:
            self._announce([member.server for member in self.that_are(*SERVING)])
            self.changed.notify_all()

    def resize(self, size: int) -> list[Slot]:
        """Start the missing slots, and return those that must go: the failed, then the least useful, the newest."""

        def uselessness(slot: Slot) -> tuple[bool, bool, int]:
            status = slot.status(self.step)
            return status.place is None, status.lag is None, status.lag or 0

        with self.changed:
            if self.closed:
                raise Conflict("The fleet is closed.")
            usable = (slot for slot in self.slots if slot.member.state is not MemberState.FAILED)
            staying = set(sorted(usable, key=uselessness)[:size])
            leaving = [slot for slot in self.slots if slot not in staying]
            self.slots = [slot for slot in self.slots if slot in staying]
            while len(self.slots) < size:
                self.slots = [*self.slots, Slot(self._config, self.notify)]
            self.notify()
        return leaving

    def take_out_of_service(self, members: Iterable[Member]) -> None:
        for member in members:
            member.move(MemberState.JOINING)
        self.notify()

    def expect_change(self) -> None:
        """Call before changing the servers. Each is then checked afterwards, unless a receipt confirms it."""
        for member in self.that_are(MemberState.CURRENT):
            member.move(MemberState.UNCONFIRMED)

    def advance(self, receipt: Receipt) -> None:
        """Count an update, and confirm the servers that took it from the fleet's previous version."""
        with self.changed:
            step = self.step + (receipt.role == "target")
            together = self.took_last_update[receipt.adapter] = set()
            for member in self.that_are(*RUNNING):
                member.error, member.failed_catch_ups = receipt.failed.get(member.server.url), 0
                if member.state in SERVING:
                    took_it = member.server.url not in receipt.failed
                    # A server that lagged has skipped versions, and its rollback would skip them again.
                    if took_it and member.step == self.step:
                        together.add(member)
                    member.step = step if took_it else member.step
                    member.move(MemberState.CURRENT if member in together else MemberState.UNCONFIRMED)
            self.step = step
            self.notify()

    def close(self) -> None:
        with self.changed:
            slots, self.slots, self.closed = self.slots, [], True
            self.notify()
        Slot.stop(slots)
