"""Routes over seeded random layouts, against numpy's indexing of a tensor whose bytes are numbered."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

from liveweights.core import routes
from liveweights.core.digest import Region
from liveweights.core.routes import Layout, Routes
from liveweights.errors import UpdateRefused


def numbers(region):
    """The number of each of a region's bytes, by row."""
    return region.offset + region.stride * np.arange(region.rows)[:, None] + np.arange(region.run)


def edges(seeded, length, parts):
    """Uneven parts of a length, some of them empty."""
    return itertools.pairwise([0, *sorted(seeded.randint(0, length) for _ in range(parts - 1)), length])


def tiling(seeded, elements, size):
    """A flat cut as ZeRO-3 makes, or a grid on the tensor seen as a matrix of any width."""
    if seeded.random() < 0.25:
        found = [Region.dense(low * size, (high - low) * size) for low, high in edges(seeded, elements, 4)]
    else:
        width = seeded.choice([width for width in range(1, elements + 1) if elements % width == 0][-8:])
        found = [
            Region((top * width + left) * size, width * size, bottom - top, (right - left) * size)
            for top, bottom in edges(seeded, elements // width, seeded.randint(1, 3))
            for left, right in edges(seeded, width, seeded.randint(1, 3))
        ]
    return [region for region in found if region.nbytes]


def dealt(seeded, regions, ranks, at_least):
    """Each region on some of the ranks."""
    hands = [[] for _ in range(ranks)]
    for region in regions:
        for rank in seeded.sample(range(ranks), seeded.randint(at_least, ranks)):
            hands[rank].append(region)
    return hands


def model(seeded):
    """Each tensor's bytes and element size, then by rank and name the regions that are held and that are needed."""
    held, needed = ([{} for _ in range(seeded.randint(1, 5))] for _ in range(2))
    sizes, itemsizes = {}, {}
    for kind in range(3):
        size, elements = seeded.choice([1, 2, 4]), math.prod(seeded.choices([1, 2, 3, 8, 15, 32], k=3))
        holding = dealt(seeded, tiling(seeded, elements, size), len(held), 1)
        for name in (f"{kind}.{layer}" for layer in range(3)):
            if name.endswith(".0") or seeded.random() < 0.5:  # Otherwise it is cut like the one before.
                servers = [region for _ in range(seeded.randint(1, 2)) for region in tiling(seeded, elements, size)]
                needing = dealt(seeded, servers, len(needed), 0)
            sizes[name], itemsizes[name] = elements * size, size
            for rank, regions in zip(held + needed, holding + needing, strict=True):
                rank[name] = regions
    return sizes, itemsizes, held, needed


def route(sizes, held, needed):
    """Through the encoding in which the ranks tell each other."""
    sides = ([Layout.decode(Layout.of(list(sizes), rank).encode()) for rank in side] for side in (held, needed))
    return Routes(sizes, *sides)


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 300), marks=pytest.mark.slow)], ids=str)
def test_each_needed_element_arrives_exactly_once(seeds):
    for seed in seeds:
        seeded = random.Random(seed)
        sizes, itemsizes, held, needed = model(seeded)
        # Counted from 1 and added up, so an element that came twice, or not at all, shows.
        blocks = {
            (receiver, name, number): torch.zeros(region.rows, region.run // itemsizes[name], dtype=torch.int64)
            for receiver, rank in enumerate(needed)
            for name, regions in rank.items()
            for number, region in enumerate(regions)
        }
        carried, limit = np.zeros((len(held), len(needed)), np.int64), seeded.choice([1024, 5000, 1 << 20])
        for sender, rank in enumerate(held):
            for name, moves in route(sizes, held, needed).moves(sender).items():  # Each rank works out its own.
                size = itemsizes[name]
                shards = [torch.from_numpy(numbers(region)[:, ::size] + 1) for region in rank[name]]
                for receiver, shard, block, region in moves:
                    for part in routes.cut(region, limit):
                        assert 0 < part.nbytes <= limit and part.offset % size == part.run % size == 0, seed
                        values = routes.select(shards[shard], rank[name][shard], part, size)
                        into = blocks[receiver, name, block]
                        routes.select(into, needed[receiver][name][block], part, size).add_(values)
                        carried[sender, receiver] += part.nbytes
        for (receiver, name, block), found in blocks.items():
            assert np.array_equal(found, numbers(needed[receiver][name][block])[:, :: itemsizes[name]] + 1), seed
        assert np.array_equal(route(sizes, held, needed).traffic(), carried), seed


def test_an_intersection_is_the_bytes_in_both():
    seeded = random.Random(0)

    def region():
        stride = seeded.choice([5, 8, 8, 12])
        return Region(seeded.randrange(30), stride, seeded.randrange(6), seeded.randint(0, stride))

    for a, b in ((region(), region()) for _ in range(3000)):
        found = sorted(number for part in routes.intersect(a, b) for number in numbers(part).flat)
        assert found == np.intersect1d(numbers(a), numbers(b)).tolist(), (a, b)


def test_a_piece_that_is_missing_or_misplaced_is_refused_by_name():
    faults = set()
    for seed in range(150):
        seeded = random.Random(seed)
        regions = tiling(seeded, 360, 2)
        wrong = regions.pop(seeded.randrange(len(regions)))
        if seeded.random() < 0.7 or not regions:
            regions.append(wrong._replace(offset=wrong.offset + seeded.choice([2, wrong.stride, 720])))
        whole = {"good": [Region.dense(0, 8)]}
        held = [whole | {"bad": hand} for hand in dealt(seeded, regions, 3, 1)]
        with pytest.raises(UpdateRefused, match=r"^bad: .*(missing|misplaced)") as refusal:
            route({"good": 8, "bad": 720}, held, [whole])
        faults.add(refusal.value.kind)
    assert faults == {"incomplete", "sharding"}


def test_a_tensor_that_no_rank_holds_is_not_sent():
    whole = [Region.dense(0, 8)]
    assert list(route({"a": 8, "b": 8}, [{"b": whole}], [{"a": whole, "b": whole}]).moves(0)) == ["b"]


@pytest.mark.parametrize(("holders", "receivers"), [(2, 1), (3, 2), (4, 4), (8, 3), (2, 5)])
def test_replicas_share_the_sending(holders, receivers):
    nbytes = 3 << 20
    columns = [{"w": [Region(left, 2048, nbytes // 2048, 1024) for left in (0, 1024)]}] * receivers
    sent = route({"w": nbytes}, [{"w": [Region.dense(0, nbytes)]}] * holders, columns).traffic().sum(axis=1)
    assert sent.tolist() == pytest.approx([nbytes * receivers / holders] * holders, rel=0.02)
