"""`sglang.Engine` in process. It signals its parent and spawns children, so it gets a process of its own.

Nothing is forked here: as on a GPU, each worker imports SGLang and loads the plugin by itself.
"""

import os
import subprocess
import sys

import pytest

from tests.server.harness import NORM, PROMPT, ROOT


@pytest.mark.slow
def test_engine(a, b):
    env = os.environ | {"OMP_NUM_THREADS": "1", "SGLANG_HOST_IP": "127.0.0.1"}
    command = [sys.executable, "-m", __name__, a.path, b.path]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, process_group=0)
    assert result.stdout.endswith("done\n"), result.stderr[-5000:]


def drive(a, b):
    import pytest
    import sglang

    from liveweights import ServerUnavailable, UpdateRefused

    def generate():
        answer = engine.generate(input_ids=PROMPT, sampling_params={"max_new_tokens": 4, "temperature": 0})
        return answer["meta_info"]["weight_version"], answer["output_ids"]

    engine = sglang.Engine(model_path=a, weight_version="a")
    first = generate()
    assert engine.publish_weights(b, version="b").version == engine.weight_status().version == "b"
    second = generate()
    assert second[0] == "b" and second[1] != first[1]
    assert engine.verify_weights(b) == [] and NORM in engine.verify_weights(a)
    assert engine.rollback_weights().version == "a" and generate() == first
    with pytest.raises(UpdateRefused, match="missing"):
        engine.publish_weights({})

    engine.release_memory_occupation()
    with pytest.raises(ServerUnavailable, match="Released"):
        generate()
    engine.resume_memory_occupation(["weights"])
    engine.loop.run_until_complete(engine.async_publish_weights(b, version="b"))
    engine.resume_memory_occupation(["kv_cache", "cuda_graph"])
    assert generate() == second
    with pytest.raises(UpdateRefused, match="expected any of"):
        engine.release_memory_occupation(["weight"])

    engine.sleep(keep_weights=True)
    engine.wake()
    assert generate() == second
    print("done")
    engine.shutdown()


if __name__ == "__main__":
    drive(*sys.argv[1:])
