"""A version of a store as a feed: only its deltas where the served weights are their base, else all of it."""

import logging
from collections.abc import Iterator

from liveweights.core import digest
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import Bucket, Feed, Patch, Piece, buckets_of
from liveweights.errors import UpdateRefused
from liveweights.protocol import StoreSource
from liveweights.store.store import Store, open_store
from liveweights.worker.served import Contents
from liveweights.worker.transaction import Transaction

logger = logging.getLogger(__name__)


def store_feed(source: StoreSource, transaction: Transaction) -> Feed:
    store, label, served = open_store(source.url), source.version, transaction.served
    manifest = served.survey.manifest
    specs, claim = store.specs(label), _served_digest(store, label, manifest)

    def buckets() -> Iterator[Bucket]:
        try:
            is_patchable = transaction.staging.method == "plan" and claim
            if is_patchable and (changes := _changes(store, served.contents, label, manifest)) is not None:
                yield [Patch(name, manifest.specs[name], b"") for name in manifest.required]
                # A tied tensor that was stored under both of its names must move once.
                skipped = manifest.optional | manifest.aliases.keys()
                yield from ([change] for change in changes if change.name not in skipped)
                if optional := manifest.optional & specs.keys():  # No digest vouches for their base.
                    yield from buckets_of(store.tensors(label, optional))
                return
        except UpdateRefused as error:
            logger.warning("Reading all of version %r, whose keyframe may lie past this damage: %s", label, error)
        yield from buckets_of(store.tensors(label))

    return Feed(buckets=buckets(), specs=specs, digest=claim)


def _changes(store: Store, served: Contents, label: str, manifest: Manifest) -> Iterator[Piece | Patch] | None:
    """From what is served, if the store has just those values under its label."""
    if served.digest is None or all(version.label != served.version for version in store.versions()):
        return None
    base = str(served.version)
    return store.changes(base, label) if _served_digest(store, base, manifest) == served.digest else None


def _served_digest(store: Store, label: str, manifest: Manifest) -> str | None:
    """What the digest will be once `label` is served. Unknown where it is stored under other names or dtypes."""
    specs, digests = store.specs(label), store.digests(label)
    if any(specs.get(name) != manifest.specs[name] for name in manifest.required):
        return None
    return digest.total(digests[name] for name in manifest.required)
