"""`Store`: publish, read, export and prune versions by their labels."""

import copy
import json
import logging
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from liveweights.core.hostcopy import HostCopy
from liveweights.core.peft import CONFIG_FILE
from liveweights.core.tensors import NamedTensors, Patch, Piece, Spec
from liveweights.errors import Kind, UpdateRefused, encodable
from liveweights.gather import TensorStream, Weights, gather
from liveweights.gather.adapter import AdapterTensors
from liveweights.gather.megatron import with_config
from liveweights.protocol import MAX_LABEL
from liveweights.store import huggingface
from liveweights.store.backend import Backend
from liveweights.store.format import Record, StoredManifest, Version
from liveweights.store.log import Log, Snapshot
from liveweights.store.reader import Reader
from liveweights.store.writer import Base, Writer

logger = logging.getLogger(__name__)


class Store:
    """Versions of a model in a folder or at an fsspec URL. Any number of processes may read, publish and prune.

    It runs on its caller's thread. After a publish it owns a host copy of the model, to compare the next one with.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        storage_options: Mapping[str, Any] | None = None,
        *,
        keyframe_every: int = 20,
    ) -> None:
        if keyframe_every < 1:
            raise UpdateRefused(f"keyframe_every: expected 1 or more, got {keyframe_every}.", Kind.STORE)
        self._backend = Backend(location, storage_options or {})
        self._log = self._root = Log(self._backend)
        self._adapter: str | None = None
        self._keyframe_every = keyframe_every
        # At most the last version published here, by its folder. A publish pops it, so no two threads share it.
        self._bases: dict[str, Base] = {}

    def __repr__(self) -> str:
        return f"Store({self._backend.where()!r})" + (f".adapter({self._adapter!r})" if self._adapter else "")

    def adapter(self, name: str) -> "Store":
        """The versions of one LoRA adapter, with all the methods of a store. Its labels are its own."""
        view = copy.copy(self)
        view._adapter = _label(name, "An adapter's name")
        view._log, view._bases = self._root.of(view._adapter), {}
        return view

    def adapters(self) -> dict[str, Version]:
        """The newest version of each adapter."""
        return {name: versions[-1] for name in self._root.adapters() if (versions := self.adapter(name).versions())}

    def publish(
        self,
        weights: Weights,
        version: str | int,
        *,
        dtype: torch.dtype | None = None,
        files: str | os.PathLike[str] | None = None,
        keyframe: bool = False,
        rename: Callable[[str], str] | None = None,
        keep: Callable[[str], bool] | None = None,
        timeout: float = 600.0,
        adapter: str | None = None,
        config: Any = None,
    ) -> Version:
        """Add a version. Every rank of a sharded model calls this; one writes, and all get the result.

        `dtype` casts floats. `files` is a folder or hub model whose config and tokenizer go with the version.
        `adapter` and `config` are those of `Publisher.publish`.
        """
        store = self if adapter is None else self.adapter(adapter)
        label = _label(version)
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise UpdateRefused(f"dtype: expected a float dtype such as torch.bfloat16, got {dtype!r}.", Kind.STORE)

        def deliver(specs: dict[str, Spec] | None, stream: TensorStream) -> Version:
            # A tied head is left out, as in a checkpoint. Any other second name of a tensor is kept.
            tensors = stream.with_tied_names(specs, lambda _, name: name != "lm_head.weight")[1] if specs else stream
            side_files = huggingface.side_files(files)
            if isinstance(source, AdapterTensors):
                # The base's config.json lets a server refuse an adapter that was trained on another model.
                configs = {CONFIG_FILE: source.adapter_config, "config.json": stream.config}
                side_files |= {
                    name: json.dumps(each, indent=2, default=str).encode() for name, each in configs.items() if each
                }
            else:
                side_files |= huggingface.side_files(weights)
            return store._publish(tensors, label, dtype, keyframe, side_files)

        source = (
            AdapterTensors(weights, store._adapter, config, rename) if store._adapter else with_config(weights, config)
        )
        return gather(source, deliver, rename=rename, keep=keep, timeout=timeout)

    def import_dcp(
        self, path: str | os.PathLike[str], version: str | int, *, prefix: str | None = None, **options: Any
    ) -> Version:
        """Publish the model in a torch distributed checkpoint, with the options of `publish`.

        DCP's metadata is a pickle, so import only what you trust.
        """
        from liveweights.store import dcp  # torch takes a second to import it.

        return self.publish(dcp.read(path, prefix), version, **options)

    def versions(self) -> list[Version]:
        """In publishing order. A store that does not exist yet has none."""
        log = self._log.read()
        # Leaving out a damaged newest record would look like a stalled trainer. `verify` reports older ones.
        if log.last in log.damaged:
            raise UpdateRefused(log.damaged[log.last], Kind.STORE)
        return [record.version(record.number in log.pinned) for record in log.listed]

    def specs(self, label: str) -> dict[str, Spec]:
        return self._manifest(label).specs

    def digests(self, label: str) -> dict[str, int]:
        return {name: int(entry.digest, 16) for name, entry in self._manifest(label).tensors.items()}

    def tensors(self, label: str, names: Collection[str] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole, checked tensors, one at a time: all, or those among `names`. The caller may keep them."""
        return Reader(self._backend).tensors(self._chain(label), names)

    def load(self, label: str) -> dict[str, torch.Tensor]:
        return dict(self.tensors(label))

    def changes(self, base_label: str, label: str) -> Iterator[Piece | Patch] | None:
        """What turns one version into a later one, in order. A tensor may come several times.

        None when no deltas lead there, or when several of them add up to more than the model.
        """
        log = self._log.read()
        route = log.route(base_label, log.find(_label(label)))
        return None if route is None else Reader(self._backend).changes(route[1:])

    def export(self, label: str, folder: str | os.PathLike[str]) -> Path:
        """Write a version as a Hugging Face or PEFT folder, which must be new or empty."""
        reader, chain = Reader(self._backend), self._chain(label)
        folder = Path(folder).expanduser().resolve()
        specs, files = reader.manifest(chain[-1]).specs, reader.files(chain[-1])
        if self._adapter:
            files.pop("config.json", None)  # With it, transformers would take the folder for a whole model.
        huggingface.export(folder, specs, reader.tensors(chain), files, is_adapter=bool(self._adapter))
        return folder

    def pin(self, label: str) -> None:
        """Keep a version through every prune."""
        self._log.pin(_label(label))

    def unpin(self, label: str) -> None:
        self._log.unpin(_label(label))

    def prune(self, keep: int, *, abandoned_after: float = 86400.0) -> list[str]:
        """Drop all but the last `keep` versions and the pinned ones, and give the labels dropped.

        What a writer began over `abandoned_after` seconds ago and never finished goes too.
        """
        if keep < 1:
            raise UpdateRefused(f"keep: expected 1 or more, got {keep}.", Kind.STORE)
        return [record.label for record in self._log.prune(keep, abandoned_after)]

    def verify(self, label: str | None = None) -> list[str]:
        """Rebuild one version or all, and give a line for each that is not sound. Holds one model in memory."""
        self._root = Log(self._backend)  # Records that were sound when they were cached may not be now.
        self._log = self._root.of(self._adapter)
        log = self._log.read()
        problems = list(log.damaged.values()) if label is None else []
        held: dict[int | None, dict[str, torch.Tensor]] = {}
        for record in log.listed if label is None else [log.find(_label(label))]:
            tensors, held = held.get(record.base), {}
            try:
                reader = Reader(self._backend)
                # A keyframe is stored both whole and as deltas, and both are read.
                if tensors is None:
                    tensors = dict(reader.tensors(log.chain(record)))
                    for _ in reader.changes([record]) if record.keyframe and record.base else ():
                        pass
                else:
                    reader.advance(record, tensors)
                    for name, tensor in reader.tensors([record]) if record.keyframe else ():
                        reader.check(record, name, tensor)
                for name in reader.manifest(record).tensors:
                    reader.check(record, name, tensors[name])
                reader.files(record)
                held = {record.number: tensors}
            except UpdateRefused as error:
                problems.append(f"Version {record.label!r}: {error}")
        return problems

    def _publish(
        self, tensors: NamedTensors, label: str, dtype: torch.dtype | None, keyframe: bool, files: dict[str, bytes]
    ) -> Version:
        log = self._log.read()
        log.refuse_taken(label)
        # A step changes all of an adapter, so each of its versions is stored whole.
        base, chain = (None, []) if self._adapter else self._newest(log)
        writer = Writer(base, tensors, dtype)
        # Bound what a reader has to replay, in steps and in bytes.
        replay = sum(link.delta_size for link in chain[1:]) + writer.delta_size
        keyframe = keyframe or len(chain) >= self._keyframe_every or 2 * replay > writer.model_size
        base = writer.commit(self._backend, self._log, label, keyframe, files, self._adapter)
        self._bases = {} if self._adapter else {base.record.folder: base}
        return base.record.version()

    def _newest(self, log: Snapshot) -> tuple[Base | None, list[Record]]:
        """The version to take deltas from, and its chain."""
        if not log.listed:
            return None, []
        record = log.listed[-1]
        base, self._bases = self._bases.pop(record.folder, None), {}
        try:
            reader, chain = Reader(self._backend), log.chain(record)
            if base is None:
                base = Base(record, reader.manifest(record), HostCopy())
                for name, tensor in reader.tensors(chain):
                    base.tensors.put(name, tensor)
            return base, chain
        except UpdateRefused as error:
            logger.warning("Writing a keyframe, since the last version cannot be read: %s", error)
            return None, []

    def _manifest(self, label: str) -> StoredManifest:
        return Reader(self._backend).manifest(self._log.read().find(_label(label)))

    def _chain(self, label: str) -> list[Record]:
        log = self._log.read()
        return log.chain(log.find(_label(label)))


def _label(version: str | int, what: str = "A label") -> str:
    label = str(version)
    if not isinstance(version, str | int) or not 0 < len(label) <= MAX_LABEL or encodable(label) != label:
        raise UpdateRefused(f"{what} is text of 1 to {MAX_LABEL} characters, got {version!r:.80}.", Kind.STORE)
    return label
