"""The order of versions. Publishes, pins and prunes may run at the same time, with no lock.

Only one writer can create a given record. Beyond that, each operation first writes its own record or mark, and then
lists the log again. So of two that conflict, at least one sees the other and backs out.
"""

import functools
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from liveweights.errors import Conflict, Kind, UpdateRefused, some
from liveweights.store.backend import Backend
from liveweights.store.format import ADAPTERS, NewerFormat, Record, home, seal, unseal

_NAME = re.compile(r"([0-9]{10})\.(json|pinned|pruned)")
_FOLDER = re.compile(r"([0-9]+)-[0-9a-f]{16}")
_HASH = re.compile(r"[0-9a-f]{32}")
_COMMIT_SECONDS = 60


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

    def ancestry(self, record: Record) -> Iterator[Record]:
        """A version, its base, that one's base and so on, through keyframes too, as far as the records go."""
        yield record
        while record.base is not None and record.base < record.number and record.base in self.records:
            record = self.records[record.base]
            yield record

    def chain(self, record: Record) -> list[Record]:
        """The records that it takes to build a version, from its keyframe on."""
        chain = []
        for link in self.ancestry(record):
            chain.append(link)
            if link.keyframe:
                return chain[::-1]
        base = chain[-1].base or 0
        reason = self.damaged.get(base, f"{self.where}/log/{base:010d}.json is missing.")
        raise UpdateRefused(f"Version {record.label!r} lacks a link of its chain: {reason}", Kind.STORE)

    def route(self, base_label: str | None, target: Record) -> list[Record] | None:
        """A base, then the versions whose deltas lead from it to `target`.

        None if no deltas lead there, or if several of them add up to more than the model.
        """
        # A pruned version's label is free again, and then names the newer one.
        base = max((number for number, each in self.records.items() if each.label == base_label), default=None)
        steps: list[Record] = []
        for link in self.ancestry(target):
            if link.number == base:
                is_too_long = len(steps) > 1 and sum(step.delta_size for step in steps) > target.model_size
                return None if is_too_long else [link, *reversed(steps)]
            steps.append(link)
        return None

    def excerpt(self, target: Record) -> "Snapshot":
        """Only the records that `chain` and `route` can use to reach `target`, which is the last of them."""
        links: list[Record] = []
        size, has_keyframe = 0, False
        for link in self.ancestry(target):
            if has_keyframe and len(links) > 1 and size > target.model_size:
                break
            links.append(link)
            size, has_keyframe = size + link.delta_size, has_keyframe or link.keyframe
        return Snapshot(self.where, {link.number: link for link in reversed(links)}, self.damaged, set(), set())


class Log:
    """Owns a store's log/ folder, or one adapter's, and a cache of its records. Any thread may call it."""

    def __init__(self, backend: Backend, inside: str = "") -> None:
        self.backend, self.data = backend, f"{inside}data"
        # Not "log", so that a reader from before adapters, if it is given this folder, finds no model in it.
        self._folder = f"{inside}versions" if inside else "log"
        self._known: dict[int, Record] = {}
        self._adapters: dict[str, Log] = {}

    def of(self, adapter: str | None) -> "Log":
        """Called on the model's log. None gives that itself."""
        return self if adapter is None else self._inside(home(adapter))

    def adapters(self) -> list[str]:
        """Called on the model's log. Only its records hold an adapter's name, so a new one's are read."""
        logs = [self._inside(f"{ADAPTERS}/{name}/") for name in self.backend.names(ADAPTERS) if _HASH.fullmatch(name)]
        return sorted({r.adapter for log in logs for r in (log._known or log.read().records).values() if r.adapter})

    def read(self) -> Snapshot:
        """One listing, and the records that are new since the last call."""
        numbers: dict[str, set[int]] = {"json": set(), "pinned": set(), "pruned": set()}
        for match in filter(None, map(_NAME.fullmatch, self.backend.names(self._folder))):
            numbers[match[2]].add(int(match[1]))
        known = self._known
        fresh, damaged = self._fetch(sorted(numbers["json"] - known.keys()))
        # Records never change, unless the store was deleted and begun again. One of them is enough to tell, if it is
        # read last: otherwise the cache could keep records of two stores for good.
        probe = sorted(numbers["json"] & known.keys())[-1:]
        if self._fetch(probe)[0] != {number: known[number] for number in probe}:
            known, (fresh, damaged) = {}, self._fetch(sorted(numbers["json"]))
        known = known | fresh
        self._known = records = {number: known[number] for number in sorted(numbers["json"] & known.keys())}
        adapter = next((record.adapter for record in records.values()), None)
        where = self.backend.where() + (f", for the adapter {adapter!r}," if adapter else "")
        return Snapshot(where, records, damaged, numbers["pinned"], numbers["pruned"])

    def append(self, record: Record, base: Record | None) -> Record:
        """Give a version, whose data is all written, the next free number. Its deltas start from `base`."""
        deadline = time.monotonic() + _COMMIT_SECONDS
        log = self.read()
        while time.monotonic() < deadline:
            log.refuse_taken(record.label)
            # In a store that was begun again, the base's number belongs to other weights.
            base_number = base.number if base and log.records.get(base.number) == base else None
            record = msgspec.structs.replace(record, number=log.last + 1, base=base_number)
            if not record.keyframe and not log.keeps(record.base or 0):
                raise _base_pruned(record)
            self.backend.create(self._path(record.number, "json"), seal(record), f"{self.data}/{record.folder}")
            # `create` cannot say who won: a request that was retried can collide with its own first attempt.
            log = self.read()
            if log.records.get(record.number) != record:
                continue
            if not record.keyframe and not log.keeps(record.base or 0):
                self.backend.write(self._path(record.number, "pruned"), b"")
                raise _base_pruned(record)
            return record
        raise Conflict(f"Version {record.label!r} lost to other writers for {_COMMIT_SECONDS} s.", Kind.STORE)

    def pin(self, label: str) -> None:
        log = self.read()
        record = log.find(label)
        number = record.number
        if number in log.pinned:
            return
        self.backend.write(self._path(number, "pinned"), b"")
        log = self.read()
        if number in log.pruned or log.records.get(number) != record:
            self.backend.remove(self._path(number, "pinned"))
            raise Conflict(f"Version {label!r} was pruned before the pin took hold.", Kind.STORE)

    def unpin(self, label: str) -> None:
        self.backend.remove(self._path(self.read().find(label).number, "pinned"))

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
                self.backend.write(self._path(number, "pruned"), b"")

        log = self.read()
        needed = {link.number for record in log.listed for link in log.chain(record)}
        # The last number stays taken, so that no number is ever given twice.
        for number in sorted(log.pruned - log.pinned - needed - {log.last}):
            if number in log.records:
                self.backend.remove_folder(f"{self.data}/{log.records[number].folder}")
            self.backend.remove(self._path(number, "json"))
            self.backend.remove(self._path(number, "pruned"))
        self._sweep(time.time() - abandoned_after)
        return [record for record in before.listed if not log.keeps(record.number)]

    def _inside(self, folder: str) -> "Log":
        return self._adapters.setdefault(folder, Log(self.backend, folder))

    def _path(self, number: int, suffix: str) -> str:
        return f"{self._folder}/{number:010d}.{suffix}"

    def _sweep(self, begun_before: float) -> None:
        """Remove the folders that killed writers left. Only their age tells them from those of running writers."""
        folders = self.backend.names(self.data)
        log = self.read()
        if log.damaged:  # Which folder a damaged record names is unknown.
            return
        for folder in set(folders) - {record.folder for record in log.records.values()}:
            if (match := _FOLDER.fullmatch(folder)) and int(match[1]) <= begun_before:
                self.backend.remove_folder(f"{self.data}/{folder}")

    def _fetch(self, numbers: list[int]) -> tuple[dict[int, Record], dict[int, str]]:
        records, damaged = {}, {}
        paths = [self._path(number, "json") for number in numbers]
        for number, path, data in zip(numbers, paths, self.backend.read_many(paths) if paths else [], strict=True):
            try:
                if data is not None:
                    records[number] = unseal(data, Record, self.backend.where(path))
            except NewerFormat:
                raise
            except UpdateRefused as error:
                damaged[number] = str(error)
        return records, damaged


@functools.lru_cache(maxsize=8)
def open_log(url: str) -> Log:
    """One for each URL in a server process, so that its client and its cache of records outlive a pull."""
    return Log(Backend(url, {}))


def _base_pruned(record: Record) -> Conflict:
    return Conflict(f"The base of version {record.label!r} was pruned while it was written. Publish again.", Kind.STORE)
