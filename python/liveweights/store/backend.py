"""The few file operations that a store needs, on a folder or any fsspec file system."""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from liveweights.core import pages
from liveweights.errors import Kind, UpdateRefused


class Backend:
    """Owns a store's file system client. Any thread may call it, and every failure is an `UpdateRefused`.

    Paths are relative to the store's root. They are never expanded as globs, as `fs.cat` and `fs.rm` would do.
    """

    def __init__(self, location: str | os.PathLike[str], storage_options: Mapping[str, Any]) -> None:
        location = os.fspath(location)
        if not location:
            raise UpdateRefused("A store needs a folder or a URL, got an empty string.", Kind.STORE)
        if "://" in location:
            try:
                self._fs, root = fsspec.url_to_fs(location, **storage_options)
            except (ImportError, ValueError, TypeError, OSError) as error:
                raise UpdateRefused(
                    f"Cannot open a store on {location.partition('://')[0]}: {error}", Kind.STORE
                ) from error
        else:
            self._fs, root = LocalFileSystem(), os.path.abspath(os.path.expanduser(location))
        self._root: str = root.rstrip("/")
        # fsspec's local writes are neither durable nor exclusive.
        self.is_local = isinstance(self._fs, LocalFileSystem)

    def where(self, path: str = "") -> str:
        """A path as messages show it."""
        return self._full(path) if self.is_local else str(self._fs.unstrip_protocol(self._full(path)))

    def names(self, folder: str) -> list[str]:
        with self._doing("list", folder), suppress(FileNotFoundError):
            if self.is_local:
                return os.listdir(self._full(folder))
            self._fs.invalidate_cache()
            return [path.rstrip("/").rpartition("/")[2] for path in self._fs.ls(self._full(folder), detail=False)]
        return []

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes | memoryview:
        with self._doing("read", path):
            if self.is_local:
                with open(self._full(path), "rb") as file:
                    return read_file(file, start or 0, end)
            return bytes(self._fs.cat_file(self._full(path), start=start, end=end))

    def read_many(self, paths: list[str]) -> list[bytes | None]:
        """Whole files, fetched in parallel where the file system can. None for one that is gone."""
        with self._doing("read", paths[0]):
            results = self._fs.cat_ranges([self._full(path) for path in paths], None, None, on_error="return")
        for path, result in zip(paths, results, strict=True):
            if isinstance(result, Exception) and not isinstance(result, FileNotFoundError):
                with self._doing("read", path):
                    raise result
        return [None if isinstance(result, Exception) else result for result in results]

    def write(self, path: str, data: bytes) -> None:
        """Write a file that nobody reads yet, or an empty one."""
        with self._doing("write", path):
            if self.is_local:
                _write_durably(Path(self._full(path)), data)
            else:
                self._put(path, data)

    def create(self, path: str, data: bytes, scratch: str) -> bool:
        """Create a file atomically. False if it exists. A crash may leave a temporary file in the folder `scratch`."""
        with self._doing("write", path), suppress(FileExistsError):
            if self.is_local:
                temporary, target = Path(self._full(scratch), uuid.uuid4().hex), Path(self._full(path))
                _write_durably(temporary, data)
                _make_folder(target.parent)
                try:
                    os.link(temporary, target)
                finally:
                    temporary.unlink()
                _sync_folder(target.parent)
            else:
                try:
                    self._put(path, data, mode="create")
                except OSError:
                    # Servers word a failed condition differently, and s3fs knows only Amazon's wording.
                    self._fs.invalidate_cache()
                    if self._fs.exists(self._full(path)):
                        return False
                    raise
            return True
        return False

    def remove(self, path: str) -> None:
        with self._doing("remove", path), suppress(FileNotFoundError):
            self._fs.rm_file(self._full(path))

    def remove_folder(self, folder: str) -> None:
        if self.is_local:
            with self._doing("remove", folder), suppress(FileNotFoundError):
                shutil.rmtree(self._full(folder))
        else:
            for name in self.names(folder):
                self.remove(f"{folder}/{name}")

    def _put(self, path: str, data: bytes, **options: str) -> None:
        try:
            self._fs.pipe_file(self._full(path), data, **options)
        except FileNotFoundError:
            # Only now: s3fs's `makedirs` tries to create any bucket that the caller's role may not list.
            self._fs.makedirs(self._full(path).rpartition("/")[0], exist_ok=True)
            self._fs.pipe_file(self._full(path), data, **options)

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}" if path else self._root

    @contextmanager
    def _doing(self, verb: str, path: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each file system's client has error types of its own.
            reason = "it is missing" if isinstance(error, FileNotFoundError) else str(error) or repr(error)
            raise UpdateRefused(f"Cannot {verb} {self.where(path)}: {reason}.", Kind.STORE) from error


def read_file(file: BufferedIOBase, start: int = 0, end: int | None = None) -> memoryview:
    """Read a range of a file into a mapping of its own.

    Each range is read by a new thread. After `file.read`, malloc would keep a range's room in every thread's arena.
    """
    size = os.fstat(file.fileno()).st_size
    wanted = max((size if end is None else min(end, size)) - start, 0)
    buffer = memoryview(pages.mapping(wanted))[:wanted]
    file.seek(start)
    return buffer[: file.readinto(buffer)]


def _write_durably(path: Path, data: bytes) -> None:
    _make_folder(path.parent)
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    _sync_folder(path.parent)


def _make_folder(folder: Path) -> None:
    if not folder.exists():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
