"""`python -m tests.versions [RELEASE...] [pytest's options]`: runs test_core.py on each release, and prints a table.

A release is a version on PyPI, `oldest` or `newest`. By default, all that are tested.
"""

import itertools
import os
import sys
from pathlib import Path

import pytest

from liveweights.server.releases import TESTED
from tests.versions.releases import install

# So that a server's later starts need not compile SGLang again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


class Table:
    """A pytest plugin that keeps each test's outcome by row and release."""

    def __init__(self, releases):
        self.releases, self.cells, self._places = releases, {}, {}

    def pytest_collection_finish(self, session):
        for item in session.items:
            self._places[item.nodeid] = item.function.row, item.callspec.params["release"]

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.cells[self._places[report.nodeid]] = "FAILED"
        elif report.passed and report.when == "call":
            self.cells.setdefault(self._places[report.nodeid], "yes")

    def __str__(self):
        rows = dict.fromkeys(row for row, _ in self._places.values())
        lines = [["", *self.releases], ["---"] * (len(self.releases) + 1)]
        lines += [[row, *(self.cells.get((row, release), "not run") for release in self.releases)] for row in rows]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(arguments):
    named = list(itertools.takewhile(lambda argument: not argument.startswith("-"), arguments))
    releases = [{"oldest": TESTED[0], "newest": TESTED[-1]}.get(name, name) for name in named] or TESTED
    for release in releases:
        install(release)
    os.environ["TEST_SGLANG_RELEASES"] = " ".join(releases)
    table = Table(releases)
    status = pytest.main([str(Path(__file__).with_name("test_core.py")), "-q", *arguments[len(named) :]], [table])
    print(f"\n{table}")
    return status


sys.exit(main(sys.argv[1:]))
