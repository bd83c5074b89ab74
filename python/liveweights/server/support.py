"""The SGLang versions and modes that the plugin works with."""

from importlib.metadata import version
from typing import Any

from liveweights.errors import LiveWeightsError

SGLANG_VERSION = "0.5.23"
_WITHOUT = "To start SGLang without liveweights, set SGLANG_PLUGINS=liveweights_cpu."


def check_version() -> None:
    found = version("sglang")
    if found.split(".post")[0].split("+")[0] != SGLANG_VERSION:
        raise LiveWeightsError(f"it needs SGLang {SGLANG_VERSION}, and {found} is installed. {_WITHOUT}")


def check_mode(arguments: Any) -> None:
    """In these modes the plugin is not loaded in every process, or the ranks do not see a request in the same step."""
    from sglang.srt.environ import envs

    modes = {
        "--tokenizer-worker-num above 1": arguments.tokenizer_worker_num > 1,
        "--pp-size above 1": arguments.pp_size > 1,
        "--use-ray": arguments.use_ray,
        "--grpc-mode": arguments.grpc_mode or arguments.smg_grpc_mode,
        "--enable-dp-attention-local-control-broadcast": arguments.enable_dp_attention_local_control_broadcast,
        "--elastic-ep-backend": arguments.elastic_ep_backend,
        "SGLANG_RUST_SERVER": envs.SGLANG_RUST_SERVER.get(),
    }
    if used := [mode for mode, is_on in modes.items() if is_on]:
        raise SystemExit(f"liveweights does not support {', '.join(used)}. {_WITHOUT}")
