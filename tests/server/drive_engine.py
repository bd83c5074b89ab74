"""Calls each stock method of one `sglang.Engine` with a draft, and writes what it saw as JSON.

Arguments: the folders of targets A and B and of drafts A and B, a folder to write to, and the URL of a Redis.
"""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors.torch import load_file

from tests.server.senders import BroadcastSender, IpcSender

NORM = "model.norm.weight"


def updates(engine, a, b):
    """For each way to update, its success and the names that differ afterwards. Each goes to the other model."""
    from sglang.srt.model_executor.model_runner_components.weight_updater import LocalSerializedTensor
    from sglang.srt.utils import MultiprocessingSerializer
    from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

    serialize, pool = MultiprocessingSerializer.serialize, ThreadPoolExecutor()

    def plain(tensors):
        return engine.update_weights_from_tensor(list(tensors.items()))

    def wrapped(tensors):
        return plain({name: LocalSerializedTensor([serialize(tensor)]) for name, tensor in tensors.items()})

    def flattened(tensors):
        bucket = FlattenedTensorBucket(named_tensors=list(tensors.items()))
        value = {"flattened_tensor": bucket.get_flattened_tensor(), "metadata": bucket.get_metadata()}
        return engine.update_weights_from_tensor([serialize(value, output_str=True)], load_format="flattened_bucket")

    def transaction(tensors):
        assert engine.begin_weight_update()[0] and plain(tensors)[0] and engine.verify_weights(tensors)
        return engine.end_weight_update()

    def broadcast(tensors):
        sender = BroadcastSender(None, init=engine.init_weights_update_group)
        sent = pool.submit(sender.broadcast, tensors)
        dtypes, shapes = [each.dtype for each in tensors.values()], [each.shape for each in tensors.values()]
        reply = engine.update_weights_from_distributed(list(tensors), dtypes, shapes, sender.name)
        sent.result()
        assert engine.destroy_weights_update_group(sender.name)[0]
        sender.vanish()
        return reply

    def ipc(tensors):
        sender = IpcSender(None)
        with sender.sockets() as (handles, sockets):
            sent = pool.submit(sender.exchange, sockets, tensors)
            reply = engine.update_weights_from_ipc(handles)
            sent.result()
        return reply

    ways = (plain, wrapped, flattened, transaction, broadcast, ipc)
    return {
        way.__name__: [way(tensors)[0], engine.verify_weights(tensors)]
        for way, tensors in zip(ways, (b, a) * 3, strict=True)
    }


def failure(method, *arguments, **fields):
    try:
        method(*arguments, **fields)
    except Exception as error:
        return str(error)


def drive(engine, a, b, draft_b, out, redis):
    tensors_a, tensors_b = (load_file(f"{folder}/model.safetensors") for folder in (a, b))
    seen = {"updates": updates(engine, tensors_a, tensors_b)}
    seen["bad_tensor"] = engine.update_weights_from_tensor([(NORM, tensors_b[NORM][:7].clone())])
    seen["bad_name"] = failure(engine.get_weights_by_name, "policy.norm")

    # As slime does, delete the folder of an update once it is served.
    copy = shutil.copytree(b, out / "update")
    seen["updates"]["disk"] = [engine.update_weights_from_disk(str(copy))[0], engine.verify_weights(tensors_b)]
    shutil.rmtree(copy)
    engine.begin_weight_update("draft")
    engine.update_weights_from_disk(draft_b)
    seen["updates"]["draft"] = [engine.end_weight_update()[0], engine.verify_weights(draft_b, role="draft")]
    seen["norm"] = engine.get_weights_by_name(NORM, 5)
    seen["checksums"] = engine.check_weights()[2][0]["checksums"]

    folder, urls = str(out / "sharded"), {"url": f"{redis}/target", "draft_url": f"{redis}/draft"}
    seen["bad_saves"] = {
        "path": failure(engine.save_sharded_model),
        "{part}": failure(engine.save_sharded_model, path=folder, pattern="{rank}.safetensors", max_size=1),
        "draft_path": failure(engine.save_sharded_model, path=folder, draft_path=folder),
        "draft_url": failure(engine.save_remote_model, url=urls["url"]),
    }
    engine.save_sharded_model(path=folder, pattern=None, max_size=200_000)
    engine.save_remote_model(**urls)

    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    seen["bad_saves"]["not reloaded"] = failure(engine.save_sharded_model, path=str(out / "garbage"))
    return seen


def main(a, b, draft_a, draft_b, out, redis):
    import sglang

    engine = sglang.Engine(
        model_path=a,
        speculative_algorithm="STANDALONE",
        speculative_draft_model_path=draft_a,
        speculative_num_steps=2,
        speculative_eagle_topk=1,
        speculative_num_draft_tokens=3,
    )
    try:
        Path(out, "seen.json").write_text(json.dumps(drive(engine, a, b, draft_b, Path(out), redis)))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
