"""The CPU platform serves each quantized form as transformers computes it from the dequantized weights."""

import pytest

from tests.quantized import QuantizedVersion
from tests.server.harness import PROMPT, STOCK, Server, assert_greedy

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("form", "tp_size"),
    [("online", 1), ("fp8-block", 1), ("fp8-channel", 1), ("fp8-static", 1), ("int4", 1), ("int4", 2)],
)
def test_log_probabilities_are_those_of_the_dequantized_weights(tmp_path, form, tp_size):
    """Attention has the dense kernels, and the rest of each layer those for experts."""
    version = QuantizedVersion(tmp_path / "a", "qwen3_moe", 0, form)
    with Server(version, *version.flags, f"--tp-size={tp_size}", env=STOCK) as server:
        assert_greedy(version, PROMPT, server.output(6))
