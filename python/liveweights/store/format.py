"""What a store's files hold. docs/store-format.md describes the same for other readers."""

import json
from typing import Annotated, TypeVar

import msgspec
import xxhash

from liveweights.core.tensors import Spec, parse_dtype
from liveweights.errors import Kind, UpdateRefused

FORMAT = 1
MANIFEST = "manifest.json"
DELTAS = "deltas.bin"
ADAPTERS = "adapters"

T = TypeVar("T")
# Names read from a store end up in paths, so none may leave its folder.
FileName = Annotated[str, msgspec.Meta(pattern=r"^[^/\\.\x00][^/\\\x00]*$")]


class Version(msgspec.Struct, frozen=True):
    """A stored version, as `Store.versions` lists it."""

    label: str
    digest: str
    size: int  # Bytes that it added to the store, without config and tokenizer files.
    changed: float  # Share of elements. A tensor that has to be stored whole counts in full.
    time: float
    keyframe: bool
    pinned: bool = False


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """An entry of the log. A version exists from the moment that its record does."""

    number: int
    label: str
    digest: str
    size: int
    changed: float
    time: float
    keyframe: bool
    folder: FileName  # Random, so it identifies the version. A label or a number can be used again.
    base: int | None  # The number of the version that its deltas start from.
    delta_size: int  # Bytes that a reader who holds the base has to fetch.
    model_size: int
    adapter: str | None = None  # The LoRA adapter that it is a version of. The model's own records lack the field.

    def version(self, pinned: bool = False) -> Version:
        return Version(self.label, self.digest, self.size, self.changed, self.time, self.keyframe, pinned)

    def path(self, file: str) -> str:
        return f"{home(self.adapter)}data/{self.folder}/{file}"


def home(adapter: str | None) -> str:
    """The folder that holds the model's or an adapter's log and data. A name is any text, so its hash names that."""
    return "" if adapter is None else f"{ADAPTERS}/{xxhash.xxh3_128_hexdigest(adapter.encode())}/"


class Extent(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A byte range in one of a version's files, with its checksum."""

    file: FileName
    start: int
    size: int
    xxh3: str


class Entry(msgspec.Struct, omit_defaults=True, gc=False):
    """One tensor of a version: what it is, and where its delta or its values lie."""

    dtype: str
    shape: tuple[int, ...]
    digest: str
    same: bool = False  # Unchanged since the base version.
    patch: Extent | None = None
    whole: Extent | None = None

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, parse_dtype(self.dtype))


class StoredManifest(msgspec.Struct):
    """A version's manifest.json."""

    tensors: dict[str, Entry]
    headers: list[Extent]  # Of the safetensors files, so that every stored byte has a checksum.
    files: dict[FileName, FileName]  # Config and tokenizer files, each with its xxh3, which names it under files/.
    own_files: list[str] = []  # Those that were published with this version. The others are inherited.

    @property
    def specs(self) -> dict[str, Spec]:
        return {name: entry.spec for name, entry in self.tensors.items()}


class _Envelope(msgspec.Struct):
    """The format number and checksum around a record or a manifest."""

    format: int
    xxh3: str = ""
    body: msgspec.Raw = msgspec.Raw()


class NewerFormat(UpdateRefused):
    """Unlike damage, this stops every reader and writer: nothing can be assumed about such a store."""


def checksum(data: bytes | memoryview | msgspec.Raw) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def seal(value: Record | StoredManifest) -> bytes:
    """As JSON, with a checksum that `unseal` checks."""
    body = msgspec.Raw(msgspec.json.encode(value))
    return msgspec.json.encode(_Envelope(FORMAT, checksum(body), body))


def unseal(data: bytes | memoryview, kind: type[T], where: str) -> T:
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        if envelope.format > FORMAT:
            message = f"{where} has store format {envelope.format}; this liveweights reads {FORMAT}. Upgrade it."
            raise NewerFormat(message, Kind.STORE)
        if envelope.format != FORMAT or envelope.xxh3 != checksum(envelope.body):
            raise ValueError("it does not match its checksum")
        return msgspec.json.decode(envelope.body, type=kind)
    except (ValueError, msgspec.DecodeError) as error:
        raise UpdateRefused(f"{where} is damaged or cut short: {error}.", Kind.STORE) from error


def safetensors_spans(data: memoryview) -> tuple[int, dict[str, slice]]:
    """The length of a safetensors file's header, and where in the file each tensor lies."""
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(bytes(data[8:start]))
    header.pop("__metadata__", None)
    return start, {name: slice(*(start + end for end in item["data_offsets"])) for name, item in header.items()}
