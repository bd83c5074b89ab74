"""The offer of slots on a GPU, through SGLang's own sockets to real schedulers."""

import pytest

from liveweights.trainer import remote
from liveweights.trainer.channels import Channels
from tests.gpu import host_runtime


@pytest.mark.slow
def test_ranks_that_cannot_map_the_trainers_gpu_take_the_update_through_the_host(tp2, b, monkeypatch, caplog):
    assert not tp2.status()["gpus"]
    monkeypatch.setattr(Channels, "may_share_a_gpu", lambda *_: True)
    remote.warn_once.cache_clear()
    with host_runtime.installed(), tp2.publisher() as publisher:
        publisher.publish(b.tensors, b.label)
    tp2.assert_serves(b)
    assert "not by CUDA IPC" in caplog.text
    assert tp2.process.log_path.read_text().count("cannot read the trainer's GPU memory") == 2
