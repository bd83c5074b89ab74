import itertools
import random


def pytest_addoption(parser):
    parser.addoption("--shuffle", type=int, metavar="SEED", help="Run files, and each one's tests, in random order.")


def pytest_collection_modifyitems(config, items):
    """A file's tests stay together, so that its servers start once."""
    if (seed := config.getoption("shuffle")) is not None:
        seeded = random.Random(seed)
        files = [list(tests) for _, tests in itertools.groupby(items, lambda item: item.path)]
        items[:] = [item for tests in seeded.sample(files, len(files)) for item in seeded.sample(tests, len(tests))]
