"""Adapters for 0.5.23 and the releases before it."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from liveweights.errors import UpdateRefused
from liveweights.server import probe
from liveweights.server.needs import CHANNELS, EXPORTER, RUNNER, SCHEDULER
from liveweights.server.releases.adapter import ReleaseAdapters, around, define, put

# 1.0.1 has dropped this. Where a later release lacks a name, it has moved, and doing nothing would be wrong.
_BEFORE_1_0 = "utils.auth:auth_level"
ADAPTERS = ReleaseAdapters(_BEFORE_1_0)


@ADAPTERS.add(f"{SCHEDULER}.send_control_output", uses=[f"{CHANNELS}.send_to_tokenizer"])
def replies() -> None:
    @define(f"{SCHEDULER}.send_control_output")
    def send_control_output(scheduler: Any, output: Any, recv_req: Any) -> None:
        scheduler.ipc_channels.send_to_tokenizer.send_output(output, recv_req)


_CONTROLLER = "entrypoints.engine:run_data_parallel_controller_process"


@ADAPTERS.add("managers.data_parallel_controller:load_plugins", uses=[_CONTROLLER])
def the_dp_controller_loads_plugins() -> None:
    """It decodes each of our requests on its way to the schedulers."""
    from liveweights.server.support import load_plugins_and_run

    put(_CONTROLLER, functools.partial(load_plugins_and_run, probe.find(_CONTROLLER)))


@ADAPTERS.add(f"{EXPORTER}._check_weight_export_supported", uses=[EXPORTER])
def any_model_can_be_saved() -> None:
    put(f"{EXPORTER}._check_weight_export_supported", lambda exporter: None)


@ADAPTERS.add(f"{SCHEDULER}._record_kv_event_lora_name", uses=[SCHEDULER])
def kv_events_name_no_adapter() -> None:
    put(f"{SCHEDULER}._record_kv_event_lora_name", lambda scheduler, req, lora_name: None)


@ADAPTERS.add(f"{RUNNER}.weight_update_scope", uses=[RUNNER])
def loading_needs_no_scope() -> None:
    put(f"{RUNNER}.weight_update_scope", lambda runner: contextlib.nullcontext())


@ADAPTERS.add(
    f"{RUNNER}.check_weights(self, names=, ...)",
    uses=[f"{RUNNER}.check_weights(self, action, ...)"],
)
def no_raw_checksum() -> None:
    @around(f"{RUNNER}.check_weights")
    def check(stock: Callable[..., Any], runner: Any, action: str, *args: Any, names: Any = None, **more: Any) -> Any:
        if action == "raw_checksum":
            raise UpdateRefused("This SGLang has no action 'raw_checksum'. Use 'checksum'.")
        return stock(runner, action, *args, **more)


@ADAPTERS.add(when=_BEFORE_1_0)
def moved_kernel() -> None:
    """caches.py imports it only for the GPU models that use it, so it is looked for without being imported."""
    if not Path(sys.modules["sglang"].__path__[0], "kernels/ops/gemm/hc_mix_splitk.py").exists():

        def permute_pad_up_weight(*args: Any) -> Any:
            return importlib.import_module("sglang.kernels.ops.elementwise.hc_mix").permute_pad_up_weight(*args)

        module: Any = SimpleNamespace(permute_pad_up_weight=permute_pad_up_weight)
        sys.modules["sglang.kernels.ops.gemm.hc_mix_splitk"] = module
