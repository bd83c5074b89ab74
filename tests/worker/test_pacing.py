from types import SimpleNamespace

import pytest

from liveweights.worker import pacing
from liveweights.worker.pacing import Clocks, paced, read_clocks, rest_after

START = Clocks(now=100.0, running=7.0, waiting=3.0)


@pytest.mark.parametrize(
    "running, waiting, rest",
    [
        pytest.param(1.0, 0.0, 0.0, id="decoding has a core of its own"),
        pytest.param(0.75, 0.25, 3.0, id="it shares one"),
        pytest.param(0.1, 0.3, 0.0, id="an idle scheduler on a busy host"),
        pytest.param(0.0, 50.0, 12.0, id="a wait that began earlier"),
    ],
)
def test_a_helper_rests_as_long_as_decoding_needs(running, waiting, rest):
    assert rest_after(START, Clocks(START.now + 1, START.running + running, START.waiting + waiting)) == rest


def test_what_decoding_loses_during_a_rest_lengthens_the_next(monkeypatch, tmp_path):
    # A bucket, a rest in which the sender takes half a second from decoding, and a bucket that takes nothing.
    readings = iter([Clocks(0, 0, 0), Clocks(1, 0.75, 0.25), Clocks(4, 3.25, 0.75), Clocks(5, 4.25, 0.75), START])
    rests = []
    monkeypatch.setattr(pacing, "_STATISTICS", tmp_path)
    monkeypatch.setattr(pacing, "read_clocks", readings.__next__)
    monkeypatch.setattr(pacing, "time", SimpleNamespace(sleep=rests.append))
    assert list(paced("ab")) == ["a", "b"]
    assert rests == [3.0, 6.0]


def test_the_clocks_are_the_main_threads():
    before = read_clocks()
    sum(range(5_000_000))
    after = read_clocks()
    assert 0 < after.running - before.running <= after.now - before.now + 0.02


def test_every_bucket_comes_with_or_without_the_kernels_statistics(monkeypatch, tmp_path):
    assert list(paced("abc")) == ["a", "b", "c"]
    monkeypatch.setattr(pacing, "_STATISTICS", tmp_path / "absent")
    assert list(paced("abc")) == ["a", "b", "c"]
