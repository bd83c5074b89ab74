from types import SimpleNamespace

import pytest

from liveweights.worker import pacing
from liveweights.worker.pacing import Clocks, paced, read_clocks, rest_after

START = Clocks(now=100.0, running=7.0, waiting=3.0)


@pytest.mark.parametrize(
    "elapsed, running, waiting, rest",
    [
        pytest.param(0.04, 0.04, 0.0, 0.0, id="decoding has a core of its own"),
        pytest.param(0.04, 0.03, 0.01, 0.12, id="it shares one"),
        pytest.param(0.04, 0.004, 0.012, 0.0, id="an idle scheduler on a busy host"),
        pytest.param(0.04, 0.0, 50.0, 0.48, id="a wait that began earlier"),
        pytest.param(15.0, 10.0, 5.0, 1.0, id="a slow sender"),
    ],
)
def test_a_helper_rests_as_long_as_decoding_needs(elapsed, running, waiting, rest):
    end = Clocks(START.now + elapsed, START.running + running, START.waiting + waiting)
    assert rest_after(START, end) == pytest.approx(rest)


def test_contention_that_is_not_the_updates_does_not_feed_on_the_rests(monkeypatch, tmp_path):
    now, bucket, share = [0.0], 0.01, 0.08

    def pass_time(seconds):
        now[0] += seconds

    monkeypatch.setattr(pacing, "_STATISTICS", tmp_path)
    monkeypatch.setattr(pacing, "read_clocks", lambda: Clocks(now[0], now[0] * (1 - share), now[0] * share))
    monkeypatch.setattr(pacing, "time", SimpleNamespace(sleep=pass_time))
    for _ in paced(range(100)):
        pass_time(bucket)
    # Each rest answers for one bucket and one refill.
    assert now[0] / (100 * bucket) == pytest.approx(1 + 12 * 2 * share, rel=0.01)


def test_the_clocks_are_the_main_threads():
    before = read_clocks()
    sum(range(5_000_000))
    after = read_clocks()
    assert 0 < after.running - before.running <= after.now - before.now + 0.02


def test_every_bucket_comes_with_or_without_the_kernels_statistics(monkeypatch, tmp_path):
    assert list(paced("abc")) == ["a", "b", "c"]
    monkeypatch.setattr(pacing, "_STATISTICS", tmp_path / "absent")
    assert list(paced("abc")) == ["a", "b", "c"]
