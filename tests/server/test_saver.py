"""What a GPU server asks of SGLang's memory saver and queues, which are recorded here in place of a GPU's."""

from types import SimpleNamespace
from unittest import mock

import torch

from tests.server.harness import run_with_sglang


def test_the_saver_on_a_gpu():
    # In a process of its own, since importing SGLang patches transformers.
    result = run_with_sglang("-m", __name__)
    assert result.returncode == 0 and "done" in result.stdout.splitlines(), result.stdout[-5000:]


def drive():
    from liveweights.server import saver

    def make(*, enabled, backup=False):
        features = SimpleNamespace(enable_weights_cpu_backup=backup)
        calls = mock.Mock(**{"adapter.enabled": enabled})
        scheduler = SimpleNamespace(memory_saver_adapter=calls.adapter, disagg_decode_prealloc_queue=calls.queue)
        with mock.patch.object(saver, "get_exec", return_value=SimpleNamespace(features=features)):
            return saver.SchedulerSaver(scheduler, [], torch.device("cuda")), calls

    assert make(enabled=False)[0].frees == set()
    backed_up, _ = make(enabled=True, backup=True)
    assert (backed_up.backs_up, backed_up.always_keeps) == (True, False)

    plain, calls = make(enabled=True)
    assert (plain.frees, plain.backs_up) == ({"weights", "kv_cache"}, False)
    for step in (plain.pause, plain.resume):
        step("weights")
        step("kv_cache")
    assert calls.mock_calls == [
        mock.call.adapter.pause("weights"),
        mock.call.queue.release_memory_occupation(),
        mock.call.adapter.pause("kv_cache"),
        mock.call.adapter.resume("weights"),
        mock.call.adapter.resume("kv_cache"),
        mock.call.queue.resume_memory_occupation(),
    ]
    print("done")


if __name__ == "__main__":
    drive()
