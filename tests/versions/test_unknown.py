"""An SGLang that was never tested is judged by what it has."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from liveweights import ServerUnavailable, server
from liveweights.server import hooks, probe
from liveweights.server.needs import LORA_NEEDS, NEEDS
from liveweights.server.releases import TESTED
from tests.server.harness import ROOT, Server, Version
from tests.versions.copies import copy_of_sglang, run_each
from tests.versions.releases import search_path

BROKEN = {
    "managers/scheduler.py": ("maybe_sleep_on_idle", "doze"),
    "managers/schedule_batch.py": ("self.retraction_count", "self.retractions"),
    "managers/tokenizer_manager.py": (
        "def _update_model_path_info(self, model_path: str, load_format: str)",
        "def _update_model_path_info(self, load_format: str, model_path: str)",
    ),
    "entrypoints/engine.py": (
        "def _serialize_tensors_per_rank(\n        self,",
        "def _serialize_tensors_per_rank(\n        self, kind,",
    ),
    "utils/numa_utils.py": ("def init_threads_binding", "def bind_threads"),
    "model_loader/utils.py": ("def set_default_torch_dtype(dtype: torch.dtype)", "def set_default_torch_dtype()"),
}
MISSING = [
    "sglang.srt.managers.scheduler.Scheduler.maybe_sleep_on_idle is missing",
    "sglang.srt.managers.schedule_batch.Req.retraction_count is missing",
    "sglang.srt.model_loader.utils.set_default_torch_dtype takes (); expected (dtype)",
    "_update_model_path_info takes (self, load_format, model_path); expected (self, model_path, load_format)",
    "_serialize_tensors_per_rank takes (self, kind, tensors, load_format); expected (self, tensors, load_format)",
]
LOAD = "from sglang.srt.plugins import load_plugins; load_plugins()\n"
IS_STOCK = """
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.platforms import current_platform
from sglang.srt.plugins.hook_registry import HookRegistry

assert not [hook for hooks in HookRegistry._hooks.values() for _, hook, _ in hooks if "liveweights" in hook.__module__]
assert not hasattr(Engine, "publish_weights") and not hasattr(ModelRunner, "weight_update_scope")
assert type(current_platform).__module__.startswith("sglang.")
"""
COMMAND = "import sys; from liveweights.cli import main; sys.argv[1:] = {}; main()"
DOCTOR = COMMAND.format(["doctor"])
ASKED_FOR = {
    "by name": "import os; os.environ['SGLANG_PLUGINS'] = 'other, liveweights'\n" + LOAD,
    "by a setting": "import os; os.environ['LIVEWEIGHTS_FOLLOW'] = 'store'\n" + LOAD,
    "by the command": COMMAND.format(["serve", "--model-path", "none"]),
}


@pytest.fixture(scope="module")
def broken_folder(tmp_path_factory):
    return copy_of_sglang(tmp_path_factory.mktemp("broken"), "0.6.0.dev1", BROKEN)


@pytest.fixture(scope="module")
def broken(broken_folder):
    trainer = "import os; os.environ['LIVEWEIGHTS_URL'] = 'http://127.0.0.1:1'\n" + LOAD + IS_STOCK
    return run_each(broken_folder, {"trainer": trainer, "doctor": DOCTOR, **ASKED_FOR})


@pytest.mark.parametrize("how", ASKED_FOR)
def test_a_plugin_that_was_asked_for_stops_and_lists_all_that_is_missing(broken, how):
    outcome = broken[how]
    assert outcome.status == 1
    assert "liveweights cannot load: SGLang 0.6.0.dev1" in outcome.output
    assert [line for line in MISSING if line not in outcome.output] == []
    assert len(re.findall(r"^  sglang\.", outcome.output, re.MULTILINE)) == len(MISSING)
    assert "SGLANG_PLUGINS=liveweights_cpu" in outcome.output


def test_the_trainers_side_alone_gets_a_warning_and_stock_sglang(broken):
    outcome = broken["trainer"]
    assert outcome.status == 0, outcome.output
    assert outcome.output.count("liveweights is off") == 1
    assert all(line in outcome.output for line in MISSING)
    assert "CPU platform is off" in outcome.on_import


def test_the_doctor_says_what_to_do_about_each_problem(broken):
    outcome = broken["doctor"]
    assert outcome.status == 1
    assert re.search(r"^sglang +0\.6\.0\.dev1$", outcome.output, re.MULTILINE)
    for line in [*MISSING, "init_threads_binding is missing"]:
        assert re.search(rf"^problem .*{re.escape(line)}\n +-> Install a tested release", outcome.output, re.MULTILINE)
    assert re.search(r"^ok +hook on .*Scheduler\.ingest_requests$", outcome.output, re.MULTILINE)
    assert not re.search(r"^ok .*maybe_sleep_on_idle", outcome.output, re.MULTILINE)


@pytest.mark.parametrize(("command", "status"), [("doctor", 0), ("serve", 1)])
def test_with_no_sglang(command, status):
    hide = "import sys; sys.modules.update(dict.fromkeys(['sglang', 'fastapi', 'zmq', 'transformers']))\n"
    result = subprocess.run([sys.executable, "-c", hide + COMMAND.format([command])], capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    assert "pip install 'liveweights[sglang]'" in result.stdout + result.stderr


def test_everything_that_is_imported_from_sglang_is_checked():
    checked = [
        probe.dotted(need).replace("()", "") for need in (*NEEDS, *LORA_NEEDS, *(hook.target for hook in hooks.HOOKS))
    ]
    # The launcher and the CPU platform run without the plugin, and each adapter lists its own.
    files = [file for file in Path(server.__file__).parent.glob("*.py") if file.name != "launch.py"]
    imported = {
        f"{node.module}.{alias.name}"
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sglang.srt")
        for alias in node.names
    }
    assert len(imported) > 30
    assert [name for name in imported if not any(f"{each}.".startswith(f"{name}.") for each in checked)] == []


def test_the_extra_and_the_docs_have_the_tested_releases():
    assert f'sglang = ["sglang>={TESTED[0]},<={TESTED[-1]}' in (ROOT / "pyproject.toml").read_text()
    assert f"|  | {' | '.join(TESTED)} |" in (ROOT / "docs/versions.md").read_text()


@pytest.fixture(scope="module")
def a(tmp_path_factory):
    return Version(tmp_path_factory.mktemp("llama") / "a", "llama", 0)


@pytest.mark.slow
def test_a_server_process_never_falls_back(broken_folder, a):
    stopped = pytest.raises(ServerUnavailable, match="maybe_sleep_on_idle is missing")
    with stopped, Server(a, env={"PYTHONPATH": str(broken_folder)}):
        pass


@pytest.mark.slow
def test_a_fork_that_has_everything_runs_and_warns_once(tmp_path, a):
    # As the forks of RL frameworks do, it gives its weight manager one more request.
    handler = "self.weight_updater.check_weights,\n                ),"
    edits = {"managers/scheduler.py": (handler, f"{handler}\n(type('Stage', (), {{}}), self.weight_updater.stage_it),")}
    folder = copy_of_sglang(tmp_path, "0.5.24.dev3+fork", edits)
    # With spawned workers, which each load the plugin again.
    with Server(a, "--dp-size=2", env={"PYTHONPATH": str(folder)}, forked=False) as started:
        assert started.publish(a).version == "a"
        assert started.process.log().count("liveweights is untested with SGLang 0.5.24.dev3+fork") == 1


@pytest.mark.slow
def test_an_sglang_that_the_cpu_platform_cannot_subclass_still_imports(tmp_path):
    folder = copy_of_sglang(tmp_path, "0.6.0", {"platforms/cpu.py": ("CpuDeviceMixin", "HostMixin")})
    (outcome,) = run_each(folder, {"import": "import sglang.srt.managers.scheduler"}).values()
    assert outcome.status == 0, outcome.output
    assert "CPU platform is off" in outcome.on_import


@pytest.mark.slow
def test_without_a_key_installing_the_plugin_opens_nothing_that_1_0_keeps_shut(a):
    levels = """
from types import SimpleNamespace as Of
from sglang.srt.utils.auth import AUTH_LEVELS
from sglang.srt.entrypoints.http_server import _GlobalState
_GlobalState(Of(liveweights=Of(replicas=None, coordinator=None)), None, {})
print({AUTH_LEVELS[path].value for path in ("/publish_weights", "/release_memory_occupation", "/pull_weights")})
"""
    (outcome,) = run_each(search_path("1.0.1"), {"stock launcher": LOAD + levels}).values()
    assert outcome.output.endswith("{'admin_force'}\n"), outcome.output

    with (
        Server(a, env={"PYTHONPATH": search_path("1.0.1")}) as ours,
        ours.publisher(transport="broadcast") as publisher,
    ):
        publisher.publish(a.tensors, "again")
        publisher.sleep(keep_weights=True)
        publisher.wake()
        publisher.close()
        assert (ours.status()["version"], ours.status()["groups"]) == ("again", [])
        assert ours.post("/update_weights_from_disk", model_path=a.path).status_code == httpx.codes.FORBIDDEN


@pytest.mark.slow
def test_the_spawned_dp_controller_of_the_oldest_release_reads_our_requests(a):
    env = {"PYTHONPATH": search_path(TESTED[0]), "SGLANG_USE_PICKLE_IPC": "0"}
    with Server(a, "--dp-size=2", env=env, forked=False) as started:
        assert started.publish(a).version == "a"
