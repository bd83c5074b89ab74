"""The dry run, the metrics behind the dashboard, and `mismatch`, on a real server with transformers' models."""

import json
import re

import pytest
import torch
import yaml

from liveweights import Store, UpdateRefused
from tests.gather.ranks import Ranks
from tests.models import make_model
from tests.server import sharded
from tests.server.harness import PROMPT, ROOT, TOLERANCE
from tests.server.lora import Adapter, LoraServer
from tests.waiting import until

PROMPTS = [PROMPT, PROMPT[::-1] * 3]


def test_a_dry_run_needs_only_the_meta_device(tp1):
    with torch.device("meta"):
        fits, resized = make_model("llama", 0), make_model("llama", 0, vocab_size=310, rms_norm_eps=0.5)
    with tp1.publisher() as publisher:
        assert publisher.check(fits).ok
        found = {problem.name: problem.kind for problem in publisher.check(resized).problems}
    assert found == {"rms_norm_eps": "config", "model.embed_tokens.weight": "shape", "lm_head.weight": "shape"}


def test_every_metric_of_the_dashboard_and_the_alerts_exists(a, b, tmp_path):
    panels = json.loads((ROOT / "monitoring/grafana.json").read_text())["panels"]
    (group,) = yaml.safe_load((ROOT / "monitoring/alerts.yml").read_text())["groups"]
    queries = [each["expr"] for each in (*group["rules"], *(each for panel in panels for each in panel["targets"]))]
    used = [set(re.findall(r"liveweights_\w+", query)) for query in queries]
    store, adapter = Store(str(tmp_path / "store")), Adapter(tmp_path / "adapter", b, 1)
    store.publish(b.tensors, "b")
    store.publish(Adapter(tmp_path / "wide", b, 2, r=16).model, "1", adapter="too-wide")
    env = {"LIVEWEIGHTS_FOLLOW": str(tmp_path / "store")}
    with LoraServer(a, "--enable-metrics", env=env) as server, server.publisher() as publisher:
        until(lambda: publisher.status().version == "b")
        until(lambda: (each := publisher.status().following.adapters.get("too-wide")) and each.error)
        publisher.publish(adapter.model, adapter="policy")
        receipt = publisher.publish(adapter.model, adapter="policy")
        with pytest.raises(UpdateRefused):
            publisher.publish({})
        assert publisher.history()[-2].unchanged
        samples = dict(re.findall(r"^(liveweights_\S+) (\S+)$", server.http.get("/metrics/").text, re.MULTILINE))
        assert publisher.check(adapter.path, adapter="policy").ok
        assert publisher.mismatch(adapter.model, PROMPTS, adapter="policy").max < 0.01
        adapter.model.add_adapter("other", adapter.model.peft_config["default"])
        with pytest.raises(UpdateRefused, match="set_adapter"):
            publisher.mismatch(adapter.model, PROMPTS, adapter="other")
        assert re.search(r"liveweights commit: the adapter 'policy'.*NOTHING CHANGED", server.process.log())
    assert all(used) and set().union(*used) <= {name.partition("{")[0] for name in samples}
    assert samples['liveweights_adapter_versions_behind{adapter="too-wide"}'] == "1.0"
    assert (samples["liveweights_versions_behind"], samples["liveweights_follower_stuck"]) == ("0.0", "1.0")
    counts = [float(samples[f'liveweights_phase_seconds_count{{phase="{phase}"}}']) for phase in receipt.phases]
    assert counts == [2, 2, 2, 3, 3, 3]  # The pull had no trainer.
    assert samples["liveweights_unchanged_updates_total"] == samples['liveweights_refusals_total{kind="incomplete"}']
    assert (
        samples['liveweights_events_total{kind="expiry"}']
        == samples['liveweights_refusals_total{kind="shape"}']
        == "0.0"
    )


def test_mismatch_tells_stale_weights_from_equal_ones(tp2, a, b):
    model = a.model().train()
    with tp2.publisher() as publisher:
        same = publisher.mismatch(model, PROMPTS, new_tokens=4)
        stale = publisher.mismatch(b.model(), torch.tensor([PROMPT]))
        text = publisher.mismatch(model, ["t17 t42 t99"])
    assert same.ok and same.tokens == sum(map(len, PROMPTS)) + 2 * 3 and same.mean <= same.max < TOLERANCE
    assert text.ok and model.training
    assert not stale.ok and stale.differing and "weights differ" in str(stale)
    with torch.no_grad():
        theirs, ours = (each.model()(torch.tensor([PROMPT])).logits[0].float().log_softmax(-1) for each in (a, b))
    gaps = (ours - theirs)[range(len(PROMPT) - 1), PROMPT[1:]].abs()
    assert (stale.mean, stale.max) == pytest.approx((float(gaps.mean()), float(gaps.max())), abs=TOLERANCE)
    assert (stale.worst.position, stale.worst.token) == (gaps.argmax() + 1, PROMPT[gaps.argmax() + 1])


def test_equal_weights_with_a_large_gap_point_elsewhere(tp1, a):
    other_kernel, other_config = a.model().float(), make_model("llama", 0, rms_norm_eps=0.5)
    other_kernel.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    with tp1.publisher() as publisher:
        kernels, config = (publisher.mismatch(model, PROMPTS) for model in (other_kernel, other_config))
        for prompts in ("one text", [], [[]], [[1.5]], [[1]]):
            with pytest.raises(UpdateRefused, match="prompt"):
                publisher.mismatch(other_kernel, prompts)
    assert not kernels.ok and kernels.differing == []
    assert all(word in kernels.explanation for word in ("equal", "config", "float32", "bfloat16", "kernels"))
    assert not config.ok and "rms_norm_eps" in config.explanation


def test_every_rank_of_a_sharded_trainer_gets_the_same_answers(tp2):
    with Ranks(2) as ranks:
        (report, gap), other = ranks.run(sharded.check_and_compare, tp2.url, PROMPTS)
    assert (report, gap) == other and report.ok and report.routes[0].transport == "direct"
    assert gap.ok, gap
