"""Which rank holds which part of each of the trainer's tensors, and the two collectives that this allows."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
import xxhash

from liveweights.core import pages, routes
from liveweights.core.digest import MODULUS, Job, Region, scan
from liveweights.core.routes import WHOLE, Layout, Owners
from liveweights.errors import Kind, UpdateRefused, some
from liveweights.gather import shards
from liveweights.gather.boxes import as_regions
from liveweights.gather.ranks import JointCall
from liveweights.gather.shards import RankTensor

_HASHED_BYTES = 2 << 20  # A replica that is not contiguous is copied to be hashed, this much at a time.
_known: dict[object, list[Owners | None]] = {}


class Holdings:
    """One trainer rank's knowledge of all ranks' parts of some tensors, for the length of one joint call.

    Making it and each method are collective. It refuses, by the given name, a tensor that the parts do not fill.
    """

    def __init__(self, call: JointCall, names: dict[RankTensor, str]) -> None:
        self._call, self._names = call, names
        self.boxes = {tensor: tensor.boxes() for tensor in names}
        """This rank's. None where it cannot tell."""
        self._mine = {
            tensor: [part for box in boxes for part in as_regions(box, tensor.spec.shape, tensor.spec.dtype.itemsize)]
            for tensor, boxes in self.boxes.items()
            if boxes is not None
        }
        mine = Layout.listing([part[0] for part in self._mine[t]] if t in self._mine else WHOLE for t in names)
        sizes = np.array([tensor.spec.nbytes for tensor in names], np.int64).tobytes()
        self._owners = dict(zip(names, call.derive(mine.encode(), sizes, _known, self._find_owners), strict=True))

    def is_placed(self, tensor: RankTensor) -> bool:
        """Whether every rank could tell where its part belongs. This alone is not collective."""
        return self._owners[tensor] is not None

    def compare_replicas(self) -> None:
        """Refuse a part that two ranks hold with different values, since either might be the one that is sent."""
        skews: Counter[str] = Counter()
        for tensor, parts in self._mine.items():
            for index, (region, values) in enumerate(parts):
                if len(owners := (self._owners[tensor] or {}).get(region, [])) > 1:
                    # The first replica counts against all others, so that equal ones add up to nothing.
                    weight = 1 - len(owners) if owners[0] == (self._call.rank, index) else 1
                    skews[self._names[tensor]] += weight * _hash(self._names[tensor], region, values)
        if sum(self._call.exchange(skews.total())):
            total: Counter[str] = Counter()
            for theirs in self._call.exchange(skews):
                total.update(theirs)
            names = some(name for name, skew in total.items() if skew)
            raise UpdateRefused(f"{names}: the same piece is held twice, with different values.", Kind.SHARDING)

    def collect(self, wanted: Sequence[Sequence[RankTensor]]) -> list[torch.Tensor]:
        """`wanted` lists placed tensors for each rank, which gets those whole, in new memory, and no others."""
        rank, size = self._call.rank, self._call.size
        is_cuda = size > 1 and "nccl" in dist.get_backend()
        device = torch.device("cuda", torch.cuda.current_device()) if is_cuda else torch.device("cpu")
        wholes = [pages.empty(t.spec.numel, t.spec.dtype, device).view(t.spec.shape) for t in wanted[rank]]
        outgoing: list[list[torch.Tensor]] = [[] for _ in range(size)]
        incoming: list[list[torch.Tensor]] = [[] for _ in range(size)]
        for root, tensors in enumerate(wanted):
            for number, tensor in enumerate(tensors):
                spec = tensor.spec
                for region, owners in (self._owners[tensor] or {}).items():
                    holder, index = next((owner for owner in owners if owner[0] == root), owners[root % len(owners)])
                    if root == rank:
                        flat, everything = wholes[number].view(1, -1), Region.dense(0, spec.nbytes)
                        place = routes.select(flat, everything, region, spec.dtype.itemsize)
                        if holder == rank:
                            place.copy_(self._mine[tensor][index][1])
                        else:
                            incoming[holder].append(place)
                    elif holder == rank:
                        outgoing[root].append(self._mine[tensor][index][1])
        if size > 1:
            sent, sent_sizes, slots = _packed(outgoing, device)
            for slot, values in slots:
                slot.copy_(values)
            received, received_sizes, slots = _packed(incoming, device)
            self._call.vote()
            with shards.deadline([dist.distributed_c10d._get_default_group()], self._call.timeout):
                dist.all_to_all_single(received, sent, received_sizes, sent_sizes)
            for slot, place in slots:
                place.copy_(slot)
        return wholes

    def _find_owners(self, encoded: list[bytes]) -> list[Owners | None]:
        layouts = list(map(Layout.decode, encoded))
        table = np.stack([layout.choices for layout in layouts], axis=1)
        alike: dict[tuple[int, bytes], Owners | None] = {}
        found = []
        for (tensor, name), row in zip(self._names.items(), table, strict=True):
            if (key := (tensor.spec.nbytes, row.tobytes())) not in alike:
                owners = routes.owners_of(layouts, row)
                alike[key] = None if WHOLE[0] in owners else owners
                if WHOLE[0] not in owners:
                    routes.require_filled(name, Region.dense(0, tensor.spec.nbytes), list(owners))
            found.append(alike[key])
        return found


def _hash(name: str, region: Region, values: torch.Tensor) -> int:
    digest = 0
    for part in routes.cut(region, _HASHED_BYTES):
        data = routes.select(values, region, part, values.element_size()).contiguous()
        at = int(data.storage_offset()) * data.element_size()
        digest += scan([Job("", data.dtype, part, data.untyped_storage(), at)])[0].digest
    # The digest is linear, so errors in two replicas could cancel. Without the name, so would two swapped tensors.
    return xxhash.xxh3_64_intdigest(name.encode() + (digest % MODULUS).to_bytes(8))


def _packed(
    by_rank: list[list[torch.Tensor]], device: torch.device
) -> tuple[torch.Tensor, list[int], list[tuple[torch.Tensor, torch.Tensor]]]:
    """A buffer, its bytes for each rank, and each tensor's place in it beside that tensor."""
    rooms = [[-(-tensor.nbytes // 16) * 16 for tensor in tensors] for tensors in by_rank]
    buffer, at, slots = pages.empty(sum(map(sum, rooms)), torch.uint8, device), 0, []
    for tensor, room in zip(itertools.chain(*by_rank), itertools.chain(*rooms), strict=True):
        slots.append((buffer[at : at + tensor.nbytes].view(tensor.dtype).view(tensor.shape), tensor))
        at += room
    return buffer, list(map(sum, rooms)), slots
