"""The estimates in the docs are the computed ones."""

from pathlib import Path

import pytest

from benchmark import scaling

ROUTED = [pytest.param(table, marks=pytest.mark.slow) for table in scaling.ROUTED_TABLES]


@pytest.mark.parametrize("table", [*scaling.TABLES, *ROUTED])
def test_the_page_shows_the_table(table):
    assert table() in (Path(__file__).parents[2] / "docs/scaling.md").read_text()
