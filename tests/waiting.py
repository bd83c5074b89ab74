import time


def until(condition, seconds=120):
    """Wait for a true value, and return it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.02)
    return value
