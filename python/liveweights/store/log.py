"""The order of versions. Publishes, pins and prunes may run at the same time, with no lock.

Only one writer can create a given record. Beyond that, each operation first writes its own record or mark, and then
lists the log again. So of two that conflict, at least one sees the other and backs out.
"""

import re
import time
from dataclasses import dataclass

import msgspec

from liveweights.errors import Conflict, Kind, UpdateRefused, some
from liveweights.store.backend import Backend
from liveweights.store.format import NewerFormat, Record, seal, unseal

_NAME = re.compile(r"([0-9]{10})\.(json|pinned|pruned)")
_FOLDER = re.compile(r"([0-9]+)-[0-9a-f]{16}")
_COMMIT_SECONDS = 60


def _path(number: int, suffix: str) -> str:
    return f"log/{number:010d}.{suffix}"


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The log at one moment. Pruned records stay in it while a kept version is built on them."""

    where: str
    records: dict[int, Record]  # In publishing order.
    damaged: dict[int, str]
    pinned: set[int]
    pruned: set[int]

    @property
    def last(self) -> int:
        return max((*self.records, *self.damaged), default=0)

    @property
    def listed(self) -> list[Record]:
        """The versions that a user sees, oldest first."""
        return [record for number, record in self.records.items() if self.keeps(number)]

    def keeps(self, number: int) -> bool:
        return number in self.records and (number in self.pinned or number not in self.pruned)

    def find(self, label: str) -> Record:
        listed = self.listed[::-1]
        for record in listed:
            if record.label == label:
                return record
        known = f"Newest first, it has {some(repr(record.label) for record in listed)}." if listed else "It is empty."
        message = f"The store at {self.where} has no version {label!r}. {known}"
        raise UpdateRefused(" ".join([message, *list(self.damaged.values())[:3]]), Kind.STORE)

    def refuse_taken(self, label: str) -> None:
        if any(record.label == label for record in self.listed):
            raise Conflict(f"The store at {self.where} already has a version {label!r}.", Kind.STORE)

    def chain(self, record: Record) -> list[Record]:
        """The records that it takes to build a version, from its keyframe on."""
        chain = [record]
        while not chain[-1].keyframe:
            base = chain[-1].base or 0
            if base not in self.records or base >= chain[-1].number:
                reason = self.damaged.get(base, f"{self.where}/{_path(base, 'json')} is missing.")
                raise UpdateRefused(f"Version {record.label!r} lacks a link of its chain: {reason}", Kind.STORE)
            chain.append(self.records[base])
        return chain[::-1]


class Log:
    """Owns a store's log/ folder, and a cache of its records. Any thread may call it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._known: dict[int, Record] = {}

    def read(self) -> Snapshot:
        """One listing, and the records that are new since the last call."""
        numbers: dict[str, set[int]] = {"json": set(), "pinned": set(), "pruned": set()}
        for match in filter(None, map(_NAME.fullmatch, self._backend.names("log"))):
            numbers[match[2]].add(int(match[1]))
        known = self._known
        # Records never change, unless the store was deleted and begun again. One of them is enough to tell.
        probe = sorted(numbers["json"] & known.keys())[-1:]
        if self._fetch(probe)[0] != {number: known[number] for number in probe}:
            known = {}
        fresh, damaged = self._fetch(sorted(numbers["json"] - known.keys()))
        known = known | fresh
        self._known = records = {number: known[number] for number in sorted(numbers["json"] & known.keys())}
        return Snapshot(self._backend.where(), records, damaged, numbers["pinned"], numbers["pruned"])

    def append(self, record: Record) -> Record:
        """Give a version, whose data is all written, the next free number."""
        deadline = time.monotonic() + _COMMIT_SECONDS
        log = self.read()
        while time.monotonic() < deadline:
            log.refuse_taken(record.label)
            if not record.keyframe and not log.keeps(record.base or 0):
                raise _base_pruned(record)
            record = msgspec.structs.replace(record, number=log.last + 1)
            self._backend.create(_path(record.number, "json"), seal(record), f"data/{record.folder}")
            # `create` cannot say who won: a request that was retried can collide with its own first attempt.
            log = self.read()
            if log.records.get(record.number) != record:
                continue
            if not record.keyframe and not log.keeps(record.base or 0):
                self._backend.write(_path(record.number, "pruned"), b"")
                raise _base_pruned(record)
            return record
        raise Conflict(f"Version {record.label!r} lost to other writers for {_COMMIT_SECONDS} s.", Kind.STORE)

    def pin(self, label: str) -> None:
        log = self.read()
        number = log.find(label).number
        if number in log.pinned:
            return
        self._backend.write(_path(number, "pinned"), b"")
        log = self.read()
        if number in log.pruned or number not in log.records:
            self._backend.remove(_path(number, "pinned"))
            raise Conflict(f"Version {label!r} was pruned before the pin took hold.", Kind.STORE)

    def unpin(self, label: str) -> None:
        self._backend.remove(_path(self.read().find(label).number, "pinned"))

    def prune(self, keep: int, abandoned_after: float) -> list[Record]:
        before = self.read()
        newest = before.listed[-keep:]
        if not newest:
            return []
        # With a record missing, we cannot tell which files a kept version needs. Refuse before marking anything.
        for record in before.listed:
            if record.number >= newest[0].number or record.number in before.pinned:
                before.chain(record)
        for number in sorted({*before.records, *before.damaged} - before.pinned - before.pruned):
            if number < newest[0].number:
                self._backend.write(_path(number, "pruned"), b"")

        log = self.read()
        needed = {link.number for record in log.listed for link in log.chain(record)}
        # The last number stays taken, so that no number is ever given twice.
        for number in sorted(log.pruned - log.pinned - needed - {log.last}):
            if number in log.records:
                self._backend.remove_folder(f"data/{log.records[number].folder}")
            self._backend.remove(_path(number, "json"))
            self._backend.remove(_path(number, "pruned"))
        self._sweep(time.time() - abandoned_after)
        return [record for record in before.listed if not log.keeps(record.number)]

    def _sweep(self, begun_before: float) -> None:
        """Remove the folders that killed writers left. Only their age tells them from those of running writers."""
        folders = self._backend.names("data")
        log = self.read()
        if log.damaged:  # Which folder a damaged record names is unknown.
            return
        for folder in set(folders) - {record.folder for record in log.records.values()}:
            if (match := _FOLDER.fullmatch(folder)) and int(match[1]) <= begun_before:
                self._backend.remove_folder(f"data/{folder}")

    def _fetch(self, numbers: list[int]) -> tuple[dict[int, Record], dict[int, str]]:
        records, damaged = {}, {}
        paths = [_path(number, "json") for number in numbers]
        for number, path, data in zip(numbers, paths, self._backend.read_many(paths) if paths else [], strict=True):
            try:
                if data is not None:
                    records[number] = unseal(data, Record, self._backend.where(path))
            except NewerFormat:
                raise
            except UpdateRefused as error:
                damaged[number] = str(error)
        return records, damaged


def _base_pruned(record: Record) -> Conflict:
    return Conflict(f"The base of version {record.label!r} was pruned while it was written. Publish again.", Kind.STORE)
