"""Decides at start-up, in each of SGLang's processes, whether to hook it: by what it has, not by its version."""

import importlib.metadata
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from liveweights.errors import LiveWeightsError
from liveweights.server import hooks, lora, probe
from liveweights.server.needs import NEEDS
from liveweights.server.releases import TESTED, adapters
from liveweights.server.releases.adapter import Adapter
from liveweights.settings import Settings

logger = logging.getLogger(__name__)

LAUNCHER = "_LIVEWEIGHTS_LAUNCHER"
"""Set in the environment of a server that `liveweights serve` or a `ServerProcess` started."""
_WARNED = "_LIVEWEIGHTS_WARNED"
WITHOUT = "To start SGLang without liveweights, set SGLANG_PLUGINS=liveweights_cpu."
INSTALL = f"Install a tested release of SGLang: {', '.join(TESTED)}."

is_loaded = False


@dataclass(frozen=True)
class Fit:
    """How the installed SGLang meets the plugin's needs. Finding out changes nothing in it."""

    adapters: list[Adapter]
    hooks: list[hooks.Hook]
    """Those to install: all that no adapter takes the place of."""
    problems: dict[str, str]
    """By need, what is wrong that no adapter makes up for."""

    def describe_problems(self) -> list[str]:
        lines: dict[str, None] = {}
        for need, problem in self.problems.items():
            # A module that does not import is one problem, however much we need from it.
            subject = f"sglang.srt.{need.split(':')[0]}" if "imported" in problem else probe.dotted(need)
            lines[f"{subject} {problem}"] = None
        return list(lines)


def examine() -> Fit:
    found = {need: probe.problem(need) for need in NEEDS} | {hook.target: hooks.problem(hook) for hook in hooks.HOOKS}
    problems = {need: problem for need, problem in found.items() if problem}
    chosen = []
    for adapter in adapters():
        if adapter.is_wanted(problems):
            lacking = {need: problem for need in adapter.uses if (problem := probe.problem(need))}
            if not lacking:
                chosen.append(adapter)
                problems = {need: problem for need, problem in problems.items() if not adapter.meets(need)}
            elif adapter.when:  # Otherwise what it would have given is the problem to report.
                problems |= lacking
    replaced = [hook for adapter in chosen for hook in adapter.replaces]
    return Fit(chosen, [hook for hook in hooks.HOOKS if hook not in replaced], problems)


def load() -> None:
    """Hook this process's SGLang wholly or not at all."""
    global is_loaded
    if is_loaded:
        return
    Settings.from_environment()
    fit, version = examine(), sglang_version()
    if fit.problems:
        listed = "".join(f"\n  {line}" for line in fit.describe_problems())
        reason = f"SGLang {version} lacks what the plugin needs:{listed}\n{INSTALL}"
        if is_asked_for():
            raise LiveWeightsError(f"{reason} {WITHOUT}")
        _warn_once(f"liveweights is off, and this is stock SGLang. {reason} {WITHOUT} That silences this warning.")
        return
    optional = [] if lora.problems() else hooks.LORA_HOOKS
    for adapter in fit.adapters:
        adapter.apply()
    hooks.install([*fit.hooks, *optional])
    is_loaded = True
    if version not in TESTED:
        _warn_once(f"liveweights is untested with SGLang {version}. It has all that the plugin needs, so it is hooked.")


def load_plugins_and_run(main: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """The start of a process that SGLang has spawned. It is here because this module imports before any adapter."""
    from sglang.srt.plugins import load_plugins

    load_plugins()
    main(*args, **kwargs)


def sglang_version() -> str:
    try:
        return importlib.metadata.version("sglang")
    except importlib.metadata.PackageNotFoundError:  # A checkout on the path.
        return "of unknown version"


def is_our_launcher() -> bool:
    return LAUNCHER in os.environ


def selected_plugins() -> list[str]:
    """The entry points that SGLANG_PLUGINS allows. Empty if it allows all."""
    return os.environ.get("SGLANG_PLUGINS", "").replace(",", " ").split()


def why_sglang_skips_us() -> str | None:
    """Why SGLang's processes would never call the plugin's entry point."""
    if not importlib.metadata.entry_points(group="sglang.srt.plugins", name="liveweights"):
        return "its entry point is not installed. Install the package with pip; PYTHONPATH is not enough."
    if (platform := os.environ.get("SGLANG_PLATFORM", "")) not in ("", "liveweights_cpu"):
        return f"with SGLANG_PLATFORM={platform}, SGLang skips each package that has another platform. Unset it."
    if "liveweights" not in (selected_plugins() or ["liveweights"]):
        return "SGLANG_PLUGINS does not name it. Add liveweights to that list, or unset it."
    return None


def is_asked_for() -> bool:
    """Whether the user wants the plugin, or may have installed the package for the trainer's side alone.

    pip keeps no record of extras, so only what the user does at start-up tells the two apart.
    """
    has_setting = any(field.encode_name in os.environ for field in msgspec.structs.fields(Settings))
    return is_our_launcher() or has_setting or "liveweights" in selected_plugins()


def _warn_once(message: str) -> None:
    """Once a server: its other processes inherit the variable."""
    if _WARNED not in os.environ:
        os.environ[_WARNED] = "1"
        logger.warning(message)


def check_mode(_: None, arguments: Any) -> None:
    """In these modes the plugin is not loaded in every process, or the ranks do not see a request in the same step."""
    from sglang.srt.environ import envs

    def is_set(variable: str) -> bool:
        return hasattr(envs, variable) and getattr(envs, variable).get()

    # With it, a prefill server takes requests in the middle of a step, where a hold could last for ever.
    if is_set(polling := "SGLANG_ENABLE_DISAGG_PREFILL_CONTINUOUS_INPUT_POLLING"):
        logger.warning("liveweights turns %s off.", polling)
        os.environ[polling] = "0"  # The schedulers start later, and inherit it.

    # A mode that a release does not have is off.
    flags = (
        "use_ray",
        "grpc_mode",
        "smg_grpc_mode",
        "enable_dp_attention_local_control_broadcast",
        "elastic_ep_backend",
        "checkpoint_prepare_on_startup",
    )
    modes = {
        "--tokenizer-worker-num above 1": arguments.tokenizer_worker_num > 1,
        "--pp-size above 1": arguments.pp_size > 1,
        **{f"--{flag.replace('_', '-')}": getattr(arguments, flag, None) for flag in flags},
        "SGLANG_RUST_SERVER": is_set("SGLANG_RUST_SERVER"),
    }
    if used := [mode for mode, is_on in modes.items() if is_on]:
        raise SystemExit(f"liveweights does not support {', '.join(used)}. {WITHOUT}")
