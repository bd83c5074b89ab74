from types import SimpleNamespace

import httpx
import pytest
from safetensors.torch import save_file

from liveweights import Publisher
from tests import machine, toy
from tests.standin import StandIn

SERVERS = {
    "plan": {},
    "two replicas that copy": {"replicas": 2, "commit": "copy"},
    "twin": {"kind": "packed for good"},
    "in place": {"kind": "repacked"},
}


@pytest.mark.parametrize("options", SERVERS.values(), ids=SERVERS)
def test_any_order_of_calls(options, tmp_path):
    kind, versions = options.get("kind", "plain"), [toy.weights(seed) for seed in range(3)]
    folders = [tmp_path / f"{index}.safetensors" for index in range(3)]
    for tensors, folder in zip(versions, folders, strict=True):
        save_file(tensors, folder)

    def check(answer, tensors):
        assert answer["output_ids"] == [toy.token(tensors, kind)]

    with (
        StandIn(timeout=300, **options) as server,
        Publisher(server.url) as publisher,
        httpx.Client(base_url=server.url, timeout=120, trust_env=False) as http,
    ):
        subject = SimpleNamespace(
            versions=versions,
            folders=folders,
            publisher=publisher,
            post=lambda path, body: http.post(path, json=body),
            generate=lambda: http.post("/generate", json={}),
            check=check,
        )
        cases = {200, 503, "in place", "committed", "aborted", "busy", "asleep", "finite", "rollback", "new weights"}
        machine.run(subject, 6, 50, cases if kind == "repacked" else cases | {"staged", "rolled back"})
