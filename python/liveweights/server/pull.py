"""A version of a store as a feed: only its deltas where the served weights are their base, else all of it."""

import itertools

from liveweights.core import digest
from liveweights.core.manifest import Manifest
from liveweights.core.tensors import Feed, Patch, buckets_of
from liveweights.core.transaction import Transaction
from liveweights.protocol import StoreSource
from liveweights.store import Store


def store_feed(source: StoreSource, transaction: Transaction) -> Feed:
    store, served = Store(source.url), transaction.served
    manifest, contents = served.survey.manifest, served.contents
    specs, claim = store.specs(source.version), _served_digest(store, source.version, manifest)
    is_base = (
        transaction.staging.method == "plan"
        and claim is not None
        and contents.version is not None
        and any(version.label == contents.version for version in store.versions())
        and _served_digest(store, contents.version, manifest) == contents.digest is not None
    )
    changes = store.changes(str(contents.version), source.version) if is_base else None
    if changes is None:
        return Feed(buckets=buckets_of(store.tensors(source.version)), specs=specs, digest=claim)
    unchanged = [Patch(name, manifest.specs[name], b"") for name in manifest.required]
    # A tied tensor that was stored under both of its names must move once.
    once = ([change] for change in changes if change.name not in manifest.aliases)
    return Feed(buckets=itertools.chain([list(unchanged)], once), specs=specs, digest=claim)


def _served_digest(store: Store, label: str, manifest: Manifest) -> str | None:
    """What the digest will be once `label` is served. Unknown where it is stored under other names or dtypes."""
    specs, digests = store.specs(label), store.digests(label)
    if any(specs.get(name) != manifest.specs[name] for name in manifest.required):
        return None
    return digest.total(digests[name] for name in manifest.required)
