"""A trainer that was written for the release. It runs on whichever liveweights this process imports.

Arguments: a scenario, a JSON file for what the servers generated, a store, checkpoints A and B, and the servers' URLs.
"""

import json
import sys
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import load_file

from liveweights import Conflict, Publisher, UpdateRefused
from liveweights.trainer.decision import Rolling

PROMPT = [1, 17, 42, 99]
NORM = "model.norm.weight"


class Run:
    """Each scenario begins with the servers on A."""

    def __init__(self, store, a, b, *urls):
        self.store, self.urls, self.generated = store, urls, []
        self.weights = {label: load_file(f"{folder}/model.safetensors") for label, folder in (("a", a), ("b", b))}
        self.a, self.b = self.weights.values()

    def generate(self, url):
        request = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 2, "temperature": 0, "ignore_eos": True}}
        return httpx.post(f"{url}/generate", json=request | {"return_logprob": True}, timeout=120, trust_env=False)

    def expect(self, publisher, label):
        assert publisher.verify(self.weights[label]) == []
        assert {status.version for status in publisher.statuses().values()} == {label}
        self.generated += [(label, self.generate(url).json()) for url in self.urls]

    def shm(self, transport="shm"):
        with Publisher(self.urls, transport) as publisher:
            assert publisher.manifest().specs.keys() == self.a.keys()
            assert sorted(publisher.verify(self.b)) == sorted(self.b)
            receipt = publisher.publish(self.b, "b")
            assert (receipt.version, receipt.digest, receipt.failed) == ("b", publisher.status().digest, {})
            self.expect(publisher, "b")
            assert publisher.rollback().version == "a"
            self.expect(publisher, "a")
            with pytest.raises(Conflict):
                publisher.rollback()
            publisher.publish_async(self.b, "b", in_flight="retract").result()
            self.expect(publisher, "b")
            publisher.publish({NORM: self.a[NORM]}, partial=True)
            assert publisher.verify(self.b) == [NORM]

    def broadcast(self):
        self.shm("broadcast")

    def delta(self):
        near = {name: tensor.clone() for name, tensor in self.b.items()}
        for tensor in near.values():
            tensor.view(-1)[::200] += 1
        with Publisher(self.urls, delta=True) as publisher:
            whole, delta = publisher.publish(near), publisher.publish(self.b, "b")
            assert delta.delta and delta.bytes_sent < whole.bytes_sent / 10 and not delta.caught_up
            self.expect(publisher, "b")

    def refusal(self):
        faults = {
            "finite": {NORM: self.b[NORM] * torch.nan},
            "shape": {NORM: self.b[NORM][:7]},
            "name": {"x": self.b[NORM]},
        }
        with Publisher(self.urls) as publisher:
            for kind, fault in faults.items():
                with pytest.raises(UpdateRefused, match=next(iter(fault))) as refusal:
                    publisher.publish(iter((self.b | fault).items()), "bad")
                assert refusal.value.kind == kind
                self.expect(publisher, "a")
            publisher.publish(self.b, "b")
            self.expect(publisher, "b")

    def sleep(self):
        with Publisher(self.urls) as publisher:
            publisher.sleep(keep_weights=True)
            publisher.wake()
            self.expect(publisher, "a")
            publisher.sleep()
            assert publisher.status().weights == "released"
            publisher.wake()
            assert {self.generate(url).status_code for url in self.urls} == {503}
            publisher.publish(self.b, "b")
            self.expect(publisher, "b")

    def rolling(self):
        with Publisher(self.urls) as publisher:
            with pytest.raises(UpdateRefused, match="check"):
                publisher.publish(self.b, "b", rolling=Rolling(1, lambda urls: False))
            self.expect(publisher, "a")
            assert publisher.publish(self.b, "b", rolling=Rolling(1, lambda urls: len(urls) == 1)).failed == {}
            self.expect(publisher, "b")
            leveling = publisher.level()
            assert (leveling.version, leveling.behind) == ("b", {})

    def pull(self):
        with Publisher(self.urls) as publisher:
            assert publisher.pull("b", self.store).version == "b"
            self.expect(publisher, "b")


if __name__ == "__main__":
    scenario, output, *arguments = sys.argv[1:]
    run = Run(*arguments)
    getattr(run, scenario)()
    Path(output).write_text(json.dumps(run.generated))
