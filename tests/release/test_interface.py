"""Nothing that the release offered has gone. Both sides are found by introspection, the release's from git."""

import importlib.metadata
import json
import pkgutil
import re
import tomllib

import pytest

from tests.release.facts import breaks, reply_facts, schema_facts
from tests.release.surface import Surface
from tests.server.harness import ROOT, run_with_sglang


def assert_kept(released, today, *samples):
    """The samples show that the description reaches what it is meant to."""
    assert set(samples) <= set(released[0])
    found = breaks(released, today)
    assert not found, "\n".join(found)


def test_imports_signatures_results_commands_and_settings(released, environments, tmp_path):
    def describe(age):
        result = run_with_sglang("-m", "tests.release.surface", released.root, tmp_path / age, env=environments[age])
        assert result.returncode == 0, result.stdout[-5000:]
        print(result.stdout)
        return json.loads((tmp_path / age).read_text())

    assert_kept(
        describe("released"),
        describe("today"),
        "liveweights.Publisher.publish takes version in position 2",
        "liveweights.Publisher.level().behind",
        "liveweights.Publisher.servers",
        "liveweights.fleet.Fleet.members().lag",
        "liveweights.fleet.Fleet.rollback",
        "liveweights.adapters.trl_rollouts.RolloutLoop",
        "liveweights.adapters.torchrl.Engine.update_weights",
        "liveweights.store.slime.pull takes base_checkpoint",
        "liveweights.core.digest.tensor_digest",
        "liveweights.trainer.schedule.Schedule",
        "$ liveweights store prune --keep",
        "$ liveweights push --in-flight takes retract",
        "setting.LIVEWEIGHTS_TIMEOUT has the default 300.0",
        "setting LIVEWEIGHTS_CPU_OVERLAP",
        "Engine.async_publish_weights is awaited",
    )


@pytest.mark.parametrize(
    ("changed", "is_break"),
    [
        (lambda weights, version=None, more=1, *, keep=None, other=2: None, False),
        (lambda weights=None, version=None, keep=None: None, False),
        (lambda tensors, version=None, *, keep=None: None, True),
        (lambda weights, more=1, version=None, *, keep=None: None, True),
        (lambda weights, *, version=None, keep=None: None, True),
        (lambda weights, version="1", *, keep=None: None, True),
        (lambda weights, version=None, *, keep=None, more: None, True),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(changed, is_break):
    def describe(function):
        surface = Surface()
        surface.add("publish", function)
        return surface.offered, surface.required

    assert bool(breaks(describe(lambda weights, version=None, *, keep=None: None), describe(changed))) == is_break


def test_entry_points_and_extras(released):
    before, now = (tomllib.loads((root / "pyproject.toml").read_text())["project"] for root in (released.root, ROOT))
    assert before["optional-dependencies"].keys() <= now["optional-dependencies"].keys()
    for group, entries in {"console_scripts": before["scripts"], **before["entry-points"]}.items():
        assert entries.keys() <= set(importlib.metadata.entry_points(group=group).names)
        # An editable install keeps the targets that it was made with.
        assert all(callable(pkgutil.resolve_name(target)) for target in entries.values())


def describe_routes(server):
    offered, required = set(), set()
    for path, methods in server.http.get("/openapi.json").json()["paths"].items():
        for method, operation in methods.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            more_offered, more_required = schema_facts(f"{method.upper()} {path}", body.get("schema", {}))
            offered |= more_offered
            required |= more_required
    return offered, required


def describe_replies(server, store, a, b):
    """One call to each route that needs no peer, with the status that it gets and the fields of its reply."""
    source = {"type": "disk", "path": b.path}
    calls = [
        ("/publish_weights", {"source": source, "version": "b", "commit": False, "transaction": "first"}),
        ("/weight_status", None),
        ("/publish_weights", {"source": source}),
        ("/extend_weight_update", {"transaction": "first"}),
        ("/commit_weight_update", {"transaction": "first"}),
        ("/weight_manifest", None),
        ("/weight_digests", None),
        ("/get_weight_version", None),
        ("/get_load", None),
        ("/rollback_weights", {}),
        ("/rollback_weights", {}),
        ("/publish_weights", {"source": source, "commit": False}),
        ("/abort_weight_update", {}),
        ("/publish_weights", {"source": source, "misspelt": 1}),
        ("/pull_weight_version", {"store": store, "version": "b"}),
        ("/weight_status", None),
        ("/update_weights_from_disk", {"model_path": a.path, "weight_version": "a"}),
        ("/update_weights_from_disk", {"model_path": f"{a.path}/absent"}),
        ("/begin_weight_update", {}),
        ("/update_weights_from_disk", {"model_path": b.path}),
        ("/end_weight_update", {}),
        ("/post_process_weights", {"post_process_quantization": True}),
        ("/weights_checker", {"action": "checksum"}),
        ("/release_memory_occupation", {"keep_weights": True}),
        ("/weight_status", None),
        ("/generate", {"input_ids": [1]}),
        ("/resume_memory_occupation", {}),
    ]
    offered = set()
    for step, (path, body) in enumerate(calls):
        reply = server.http.get(path) if body is None else server.post(path, **body)
        offered |= reply_facts(f"step {step}, {path}: {reply.status_code}", reply.json())
        if not reply.is_success:
            offered.add(f"step {step}, {path}: kind {reply.json().get('kind')}")
    return offered, ()


def describe_metrics(server):
    offered = set()
    for name, labels in re.findall(r"^(liveweights_\w+)(\{.*\})?", server.http.get("/metrics/").text, re.MULTILINE):
        offered |= {name, *(f"{name} has the label {label}" for label in re.findall(r'(\w+)="', labels))}
    return offered, ()


@pytest.fixture(scope="module")
def described(start, released_store, checkpoints):
    """For each part, the release's description and today's. Both servers follow a store that the release wrote."""
    parts = {"routes": [], "replies": [], "metrics": []}
    for age in ("released", "today"):
        with start(age, "--enable-metrics", LIVEWEIGHTS_FOLLOW=released_store, LIVEWEIGHTS_TIMEOUT="120") as server:
            server.assert_serves(checkpoints[0])
            parts["routes"].append(describe_routes(server))
            parts["replies"].append(describe_replies(server, released_store, *checkpoints))
            parts["metrics"].append(describe_metrics(server))
    return parts


def test_routes_and_their_request_fields(described):
    samples = (
        "GET /get_load",
        "POST /publish_weights.source['store'].url",
        'POST /rollback_weights.in_flight takes "drain"',
    )
    assert_kept(*described["routes"], *samples)


def test_reply_fields(described):
    samples = "step 1, /weight_status: 200.transaction.owner is str", "step 2, /publish_weights: kind busy"
    assert_kept(*described["replies"], *samples, "step 15, /weight_status: 200.following.behind is int")


def test_metrics(described):
    assert_kept(*described["metrics"], "liveweights_versions_behind", "liveweights_refusals_total has the label kind")
