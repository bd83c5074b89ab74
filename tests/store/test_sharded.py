import datetime

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from liveweights.store import Store
from tests.store.weights import labels, raw


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 33), torch.nn.Linear(33, 5))


def train(rank, folder):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=2, timeout=timeout)
    model = fully_shard(make_model(), mesh=init_device_mesh("cpu", (2,)))
    store = Store(folder / "store")
    assert store.publish(model, "live", dtype=torch.bfloat16) == store.versions()[0]
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder / "dcp")
    dist.destroy_process_group()


def test_two_ranks_publish_once_and_their_checkpoint_imports(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train, (tmp_path,), nprocs=2)
    store = Store(tmp_path / "store")
    assert store.import_dcp(tmp_path / "dcp", "saved", dtype=torch.bfloat16).changed == 0
    assert labels(store) == ["live", "saved"]
    assert raw(store.load("saved")) == raw(make_model().bfloat16().state_dict())
