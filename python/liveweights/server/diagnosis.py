"""What `liveweights doctor` reports about the SGLang that is installed. It imports SGLang and patches nothing."""

import importlib.metadata
import warnings
from collections.abc import Iterator
from typing import Literal, NamedTuple

from liveweights.errors import LiveWeightsError
from liveweights.server import cpu, hooks, lora, probe, support
from liveweights.server.needs import NEEDS
from liveweights.server.releases import TESTED
from liveweights.settings import Settings


class Finding(NamedTuple):
    """One line of the report, and what to do about it."""

    verdict: Literal["ok", "adapted", "warning", "problem"]
    text: str
    advice: str = ""


def findings() -> Iterator[Finding]:
    with warnings.catch_warnings(action="ignore"):  # SGLang's imports list the GPU kernels that they lack.
        fit = support.examine()
    yield from _environment()
    if cpu.is_needed():
        lacking = cpu.problems()
        yield from (Finding("problem", f"CPU platform: {problem}", support.INSTALL) for problem in lacking)
        if not lacking:
            yield Finding("ok", "the CPU platform fits")
    yield from _hooks(fit)
    yield from (Finding("problem", line, support.INSTALL) for line in fit.describe_problems())
    if lacking := lora.problems():
        yield Finding(
            "warning", f"LoRA adapters cannot be swapped: {lacking[0]}", "That needs a tested release from 0.5.20 on."
        )
    fitting = sum(need not in fit.problems for need in NEEDS)
    verdict: Literal["ok", "problem"] = "ok" if fitting == len(NEEDS) else "problem"
    yield Finding(verdict, f"{fitting} of {len(NEEDS)} other names and signatures fit")
    if fit.problems:
        yield Finding("problem", "the plugin cannot hook this SGLang", support.WITHOUT)


def _environment() -> Iterator[Finding]:
    if (version := support.sglang_version()) in TESTED:
        yield Finding("ok", f"SGLang {version} is a tested release")
    else:
        yield Finding("warning", f"SGLang {version} is untested", f"The tested releases are {', '.join(TESTED)}.")
    for package in ("torch", "transformers"):
        if (pin := _pin(package)) and (found := importlib.metadata.version(package).split("+")[0]) != pin:
            advice = f"If SGLang does not import or start: pip install {package}=={pin}"
            yield Finding("warning", f"SGLang pins {package} {pin}, and {found} is installed", advice)
    if reason := support.why_sglang_skips_us():
        yield Finding("problem", f"SGLang will not load the plugin: {reason}")
    try:
        Settings.from_environment()
    except LiveWeightsError as error:
        yield Finding("problem", str(error), "Correct that variable, or unset it.")


def _pin(package: str) -> str | None:
    """The exact version that SGLang asks for, if both are installed."""
    try:
        importlib.metadata.version(package)
        required = importlib.metadata.requires("sglang") or ()
    except importlib.metadata.PackageNotFoundError:
        return None
    pins = (line.removeprefix(f"{package}==") for line in required if line.startswith(f"{package}=="))
    return next((pin.split(";")[0].strip() for pin in pins if "extra" not in pin), None)


def _hooks(fit: support.Fit) -> Iterator[Finding]:
    """Those that fit. The others are among the problems."""
    for name, hook in {probe.dotted(hook.target): hook for hook in hooks.HOOKS}.items():
        if not any(probe.dotted(need) == name for need in fit.problems):
            yield Finding("adapted" if hooks.problem(hook) or hook not in fit.hooks else "ok", f"hook on {name}")
