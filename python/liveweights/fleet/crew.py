"""Who is in a fleet, and which of them are in service."""

import threading
from collections.abc import Callable

from liveweights.errors import Conflict, some
from liveweights.fleet.member import Blueprint, Instance, Member, MemberStatus
from liveweights.protocol import Receipt
from liveweights.trainer.client import Server


class Crew:
    """Whoever changes a member or an instance calls `refresh`. Whoever waits for that waits on `changed`."""

    def __init__(self, blueprint: Blueprint, announce: Callable[[list[Server]], None]) -> None:
        self.members: list[Member] = []
        self.step = 0
        """How many versions the fleet has been through."""
        self.changed = threading.Condition()
        self.closed = False
        self._blueprint, self._announce = blueprint, announce

    def instances(self) -> list[Instance]:
        return [instance for member in self.members if (instance := member.instance)]

    def serving(self, max_lag: int | None = None) -> list[Instance]:
        oldest = 0 if max_lag is None else self.step - max_lag
        return [each for each in self.instances() if (step := each.step) is not None and step >= oldest]

    def statuses(self) -> list[MemberStatus]:
        return [member.status(self.step) for member in self.members]

    def describe(self) -> str:
        """For the message of whoever has waited in vain."""
        lines = []
        for status in self.statuses():
            state = f"{status.lag} behind" if status.lag else status.state
            note = status.error or ("Ray may have no room for it." if status.state == "starting" else "")
            lines.append(f"{status.place.url if status.place else 'a server'} ({state}) {note}".strip())
        return f"The fleet has {some(lines) or 'no servers'}"

    def refresh(self) -> None:
        with self.changed:
            self._announce([instance.server for instance in self.serving()])
            self.changed.notify_all()

    def resize(self, size: int) -> list[Member]:
        """Start what is missing, and return those who must leave: the failed, then the least useful, the newest."""
        with self.changed:
            if self.closed:
                raise Conflict("The fleet is closed.")
            ranked = sorted((member for member in self.members if not member.failed), key=self._uselessness)
            staying = set(ranked[:size])
            leaving = [member for member in self.members if member not in staying]
            self.members = [member for member in self.members if member in staying]
            while len(self.members) < size:
                self.members = [*self.members, Member(self._blueprint, self.refresh)]
            self.refresh()
        return leaving

    def bench(self, instances: list[Instance]) -> None:
        """Take them out of service until they are level."""
        for instance in instances:
            instance.step, instance.level = None, False
        self.refresh()

    def doubt(self) -> None:
        """Before a change. Whoever its receipt does not vouch for is looked at afterwards: all, if it raises."""
        for instance in self.instances():
            instance.level = False

    def advance(self, receipt: Receipt) -> None:
        with self.changed:
            step = self.step + (receipt.role == "target")
            for instance in self.instances():
                took_it = instance.step is not None and instance.server.url not in receipt.failed
                # A server that lagged has jumped, and would jump back.
                instance.level = instance.took_last = took_it and instance.step == self.step
                instance.error, instance.setbacks = receipt.failed.get(instance.server.url), 0
                if took_it:
                    instance.step = step
            self.step = step
            self.refresh()

    def close(self) -> None:
        with self.changed:
            members, self.members, self.closed = self.members, [], True
            self.refresh()
        Member.stop(members)

    def _uselessness(self, member: Member) -> tuple[bool, bool, int]:
        status = member.status(self.step)
        return status.place is None, status.lag is None, status.lag or 0
