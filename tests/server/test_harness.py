"""The check that most tests here end with can fail."""

import pytest

from tests.server.harness import PROMPT, Q, assert_greedy


def test_the_reference_tells_versions_apart_and_sees_one_wrong_tensor(tp1, a, b, c):
    output = tp1.output(2)
    assert_greedy(a, PROMPT, output)
    for other in (b, c):
        with pytest.raises(AssertionError, match=f"Version {other.label} gives"):
            assert_greedy(other, PROMPT, output)

    with tp1.publisher() as publisher:
        publisher.publish({Q: b.tensors[Q]}, partial=True)
    with pytest.raises(AssertionError, match="Version a gives"):
        assert_greedy(a, PROMPT, tp1.output(2))
