"""Quantized servers keep every promise, by every route. The reference is stock SGLang, started on the same files."""

import contextlib

import pytest

from liveweights.errors import UpdateRefused
from tests.quantized import QuantizedVersion
from tests.server.harness import STOCK, Server

slow = pytest.mark.slow


@pytest.mark.parametrize(("form", "tp_size"), [("fp8-block", 1), ("online", 1), ("int4", 2)])
def test_first(tmp_path, form, tp_size):
    a, b = (QuantizedVersion(tmp_path / name, "qwen3_moe", seed, form) for seed, name in enumerate("ab"))
    with Server(a, *a.flags, f"--tp-size={tp_size}") as server:
        try:
            print(server.status()["models"])
            server.assert_serves(a)
            print(server.publish(b))
            server.assert_serves(b)
            server.ok("/rollback_weights")
            server.assert_serves(a)
        finally:
            print("\n".join(x[:300] for x in server.process.log().splitlines() if "server_args" not in x and "HTTP" not in x)[-4000:])
