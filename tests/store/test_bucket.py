"""What a store asks of a bucket."""

import uuid

import torch

from liveweights.store import Store
from tests.store.s3 import Proxy
from tests.store.weights import fill, holds, raw


def test_requests_do_not_grow_with_the_number_of_tensors(s3_options):
    url, generator = f"s3://weights/{uuid.uuid4().hex}", torch.Generator().manual_seed(0)
    state = {f"expert.{index}": torch.randn(64, 64, generator=generator) for index in range(600)}
    writer = Store(url, s3_options)
    for label in range(3):
        for tensor in state.values():
            tensor[label, :8] += 1
        writer.publish(state, label)
    with Proxy(s3_options) as proxy:
        assert raw(Store(url, proxy.options).load("2")) == raw(state)
        requests = proxy.take()
    # 9.4 MiB of whole values make two ranges, and each version's deltas one.
    ranges = sorted(request.target.rpartition("/")[2] for request in requests if request.range)
    assert ranges == ["deltas.bin"] * 2 + ["model.safetensors"] * 2
    assert len(set(requests)) == len(requests) <= 17


def test_a_role_that_is_confined_to_its_prefix_can_publish(s3_options):
    prefix = uuid.uuid4().hex
    with Proxy(s3_options, denies=lambda request: prefix not in request.target) as proxy:
        store = fill(Store(f"s3://weights/{prefix}", proxy.options), range(3))
        store.pin("0")
        store.prune(keep=1)
        assert holds(store, [0, 2])
        assert [request for request in proxy.take() if prefix not in request.target] == []


def test_a_file_system_that_has_folders_gets_them(tmp_path):
    assert holds(fill(Store(f"dir://::file://{tmp_path}"), range(2)), range(2))
