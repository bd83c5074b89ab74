"""A store of each format that has been released stays readable. The folders here are never written again."""

import shutil
from pathlib import Path

import torch

from liveweights.store import Store
from tests.store.weights import raw


def weights(step):
    """With no random numbers, which a later torch might draw otherwise."""
    bits = torch.arange(512, dtype=torch.int16) * 31
    bits[::37] += step
    bits[5::101] -= 300 * step
    return {"w": bits.view(torch.bfloat16).view(8, 64), "same": torch.arange(6.0), "step": torch.tensor(step)}


def test_format_1_opens_whole_and_takes_more(tmp_path):
    store = Store(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "store"))
    assert not store.publish(weights(4), "4").keyframe
    found = [(version.label, version.keyframe, version.pinned) for version in store.versions()]
    assert found == [("1", False, True), ("2", True, False), ("3", False, False), ("4", False, False)]
    assert [raw(store.load(str(step))) for step in range(1, 5)] == [raw(weights(step)) for step in range(1, 5)]
    assert store.verify() == []
    assert (store.export("3", tmp_path / "out") / "config.json").read_text() == "{}"
