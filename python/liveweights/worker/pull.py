"""A stored version as a feed: only its deltas if the served weights are their base, else all of it.

This runs on each rank's helper thread. The front end has resolved the label and sent the log's records, which name
files that never change. So ranks may read by different routes, but all stage the same version or fail.
"""

import contextlib
import json
import logging
from collections.abc import Iterator
from typing import Any

import msgspec

from liveweights.core import digest
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import Bucket, Feed, Patch, Piece
from liveweights.errors import UpdateRefused
from liveweights.ops import StoredSource
from liveweights.store.format import Record, StoredManifest
from liveweights.store.log import Snapshot, open_log
from liveweights.store.reader import Reader
from liveweights.store.spool import Spool
from liveweights.worker.transaction import Transaction

logger = logging.getLogger(__name__)

_BUCKET_BYTES = 4 << 20  # Small enough to be still in the CPU's cache when it is staged.


@contextlib.contextmanager
def store_feed(source: StoredSource, transaction: Transaction) -> Iterator[Feed]:
    log, backend = msgspec.json.decode(source.records, type=Snapshot), open_log(source.url).backend
    target, spool = log.listed[-1], Spool(backend)
    reader, contents, manifest = Reader(backend, spool), transaction.before, transaction.intake.manifest

    def buckets(takes_deltas: bool) -> Iterator[Bucket]:
        try:
            route = log.route(contents.version, target) if takes_deltas else None
            # The served label only suggests a base. Its digest decides.
            if route and _served_digest(reader.manifest(route[0]), manifest) == contents.digest:
                yield from _deltas(reader, log, route, manifest)
                return
        except UpdateRefused as error:
            logger.warning("Reading version %r from its keyframe, since its deltas failed: %s", target.label, error)
        yield from _buckets(reader.pieces(log.chain(target)))

    with spool.hold():
        stored = reader.manifest(target)
        expected = _served_digest(stored, manifest)
        takes_deltas = (
            not target.adapter and transaction.staging.method == "plan" and None not in (expected, contents.digest)
        )
        yield Feed(buckets=buckets(takes_deltas), specs=stored.specs, digest=expected, config=_config(reader, target))


def _deltas(reader: Reader, log: Snapshot, route: list[Record], manifest: Manifest) -> Iterator[Bucket]:
    target = route[-1]
    stored = reader.manifest(target).tensors
    # The served digest leaves optional tensors out, so it does not show that they are the base's.
    whole = set(manifest.optional & stored.keys())
    for alias, name in manifest.aliases.items():
        if alias in stored:
            # Equal bytes make equal values. Otherwise both tensors come whole, and staging compares them.
            parts = reader.parts(log.chain(target), {alias, name})
            checksums = {tuple(extent.xxh3 for _, extent, _ in each) for each in parts.values()}
            if len(checksums) > 1 or (name in stored and stored[name].spec != stored[alias].spec):
                whole |= parts.keys()
    yield [Patch(name, manifest.specs[name], b"") for name in manifest.required]
    yield from ([change] for change in reader.changes(route[1:], (manifest.required | manifest.ignored) - whole))
    if whole:
        yield from _buckets(reader.pieces(log.chain(target), whole))


def _buckets(pieces: Iterator[Piece]) -> Iterator[Bucket]:
    for piece in pieces:
        bucket: Bucket = [piece]
        size = piece.data.nbytes
        while size < _BUCKET_BYTES and (more := next(pieces, None)):
            bucket.append(more)
            size += more.data.nbytes
        yield bucket


def _config(reader: Reader, record: Record) -> dict[str, Any]:
    """Only a config that was published with this version. An inherited one may describe an earlier model."""
    try:
        files = reader.files(record, {"config.json"}.intersection(reader.manifest(record).own_files))
        return dict(json.loads(files.get("config.json", b"{}")))
    except (UpdateRefused, ValueError, TypeError) as error:  # The weights can be served without it.
        logger.warning("The config of version %r is not compared with the server's: %s", record.label, error)
        return {}


def _served_digest(stored: StoredManifest, manifest: Manifest) -> str | None:
    """The server's digest when it serves this version. Unknown if that is stored under other names or dtypes."""
    specs = stored.specs
    if any(specs.get(name) != manifest.specs[name] for name in manifest.required):
        return None
    return digest.total(int(stored.tensors[name].digest, 16) for name in manifest.required)
