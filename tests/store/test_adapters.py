"""Adapters beside a model in one store."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from typer.testing import CliRunner

from liveweights import UpdateRefused
from liveweights.cli.commands import app
from liveweights.store import Store
from tests.gather.wrappers import TOKENS, with_lora
from tests.models import make_model
from tests.store.weights import raw

CONFIG = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def factors(step):
    values = torch.arange(16.0) + step
    return {f"{Q}.lora_A.weight": values.view(2, 8), f"{Q}.lora_B.weight": -values.view(8, 2)}


def labels(store):
    return [version.label for version in store.versions()]


def test_the_model_and_each_adapter_have_versions_of_their_own(tmp_path):
    store = Store(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "store"))
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    names = ["../log", "Policy", "policy"]
    for step in range(3):
        for offset, name in enumerate(names):
            store.publish(factors(10 * offset + step), step, adapter=name, config=CONFIG)
    assert labels(store) == ["1", "2", "3"] and all(file.read_bytes() == data for file, data in before.items())
    assert {name: version.label for name, version in store.adapters().items()} == dict.fromkeys(names, "2")
    with pytest.raises(UpdateRefused, match="for the adapter 'policy', already has a version '1'"):
        store.publish(factors(0), 1, adapter="policy", config=CONFIG)

    store.adapter("policy").pin("0")
    assert store.adapter("policy").prune(1) == ["1"]
    store.prune(1, abandoned_after=0)
    assert labels(store.adapter("policy")) == ["0", "2"] and labels(store.adapter("Policy")) == ["0", "1", "2"]
    for offset, name in enumerate(names):
        assert raw(store.adapter(name).load("0")) == raw(factors(10 * offset))
        assert store.adapter(name).verify() == []
    # A reader from before adapters knows only log/, and finds none there, whichever folder it is given.
    assert [folder.parent.name for folder in tmp_path.rglob("log")] == ["store"]
    assert not any("adapter" in json.loads(file.read_bytes())["body"] for file in tmp_path.glob("store/log/*.json"))


def test_an_export_loads_with_peft(tmp_path):
    model = with_lora(make_model("llama", 0, torch.float32), use_rslora=True).eval()
    (store := Store(tmp_path / "store")).publish(model, "1", adapter="policy")
    folder = store.adapter("policy").export("1", tmp_path / "out")
    assert sorted(file.name for file in folder.iterdir()) == ["adapter_config.json", "adapter_model.safetensors"]
    loaded = peft.PeftModel.from_pretrained(make_model("llama", 0, torch.float32), folder)
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


def test_the_first_layout_opens_and_the_commands_see_it(tmp_path):
    """The folder is never written again."""
    folder = shutil.copytree(Path(__file__).with_name("format-1-adapters"), tmp_path / "store")
    assert [raw(Store(folder).adapter("policy").load(step)) for step in "12"] == [raw(factors(1)), raw(factors(2))]

    def run(command, *arguments):
        return CliRunner().invoke(app, ["store", command, str(folder), *arguments])

    assert "policy: 2" in run("list").stdout and "Versions checked: 2" in run("verify").stdout
    assert "--adapter one of 'policy'" in str(run("prune", "--keep=1").exception)
    assert "dropped: 1" in run("prune", "--keep=1", "--adapter=policy").stdout
    (file,) = folder.rglob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    assert (result := run("verify")).exit_code == 1 and "policy: Version '2'" in result.stderr
