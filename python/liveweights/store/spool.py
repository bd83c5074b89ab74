"""Share what one process fetches from a bucket with the other processes on its node.

Each range is a file in a folder that is private to the user. The first process to lock that file fetches it, and the
others read it. A process that uses the folder holds a shared lock on it, and the last to leave empties it. The kernel
drops a killed process's locks, so the next pull removes what that one left.
"""

import fcntl
import functools
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import xxhash

from liveweights.store.backend import Backend, read_file

logger = logging.getLogger(__name__)

MAX_BYTES = 2 << 30
LOCK_SECONDS = 30.0  # After this, whoever holds a lock counts as frozen.


class Spool:
    """A node's cache of a store's data files, which never change. Any thread of any server process may call it.

    It only saves requests: if the folder is full or cannot be used, each process fetches for itself.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._folder = Path(tempfile.gettempdir(), f"liveweights-spool-{os.getuid()}")

    @contextmanager
    def hold(self) -> Iterator[bool]:
        """Keep the cached ranges for the length of the block. Gives whether there is a spool to use."""
        with ExitStack() as stack:
            yield not self._backend.is_local and self._join(stack)

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes | memoryview:
        """As `Backend.read`."""
        data = None
        with self.hold() as is_usable:
            if is_usable:
                try:
                    with open(self._folder / f"{self._key(path)}-{start}-{end}", "a+b") as file:
                        _lock(file.fileno(), fcntl.LOCK_EX)
                        cached = read_file(file)
                        if cached[:8] == xxhash.xxh3_64_digest(cached[8:]):
                            return cached[8:]
                        data = self._backend.read(path, start, end)
                        self._trim(MAX_BYTES - len(data))
                        file.truncate(0)
                        file.writelines([xxhash.xxh3_64_digest(data), data])
                except OSError as error:
                    _warn_once(self._folder, error.strerror or str(error))
        return self._backend.read(path, start, end) if data is None else data

    def forget(self, path: str) -> None:
        """Drop a file that turned out to be damaged, since it may be repaired in the bucket."""
        with self.hold() as is_usable, suppress(OSError):
            for file in self._folder.glob(f"{self._key(path)}-*") if is_usable else ():
                file.unlink(missing_ok=True)

    def _key(self, path: str) -> str:
        return xxhash.xxh3_128_hexdigest(os.fsencode(self._backend.where(path)))

    def _join(self, stack: ExitStack) -> bool:
        try:
            self._folder.mkdir(0o700, exist_ok=True)
            folder = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, folder)
            if (status := os.fstat(folder)).st_uid != os.getuid() or status.st_mode & 0o077:
                raise PermissionError("it is not private to this user")
            _lock(folder, fcntl.LOCK_SH)
        except OSError as error:
            _warn_once(self._folder, error.strerror or str(error))
            return False
        stack.callback(self._leave, folder)
        return True

    def _leave(self, folder: int) -> None:
        with suppress(OSError):  # Mostly that another process still holds the folder.
            fcntl.flock(folder, fcntl.LOCK_UN)
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._trim(-1)

    def _trim(self, limit: int) -> None:
        """Keep the newest files that fit in `limit` bytes."""
        files = []
        for file in self._folder.iterdir():
            with suppress(FileNotFoundError):
                files.append((file.stat(), file))
        for status, file in sorted(files, key=lambda pair: -pair[0].st_mtime_ns):
            limit -= status.st_size
            if limit < 0:
                file.unlink(missing_ok=True)


def _lock(descriptor: int, mode: int) -> None:
    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        time.sleep(0.01)
    raise TimeoutError(f"another process has held a lock for {LOCK_SECONDS:g} s")


@functools.cache
def _warn_once(folder: Path, reason: str) -> None:
    logger.warning("Each rank fetches from the bucket for itself, since %s cannot be used: %s.", folder, reason)
