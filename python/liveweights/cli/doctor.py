"""`liveweights doctor`: whether the plugin would work here, without starting a server."""

import importlib.metadata
import importlib.util
import platform
import sys

from liveweights.errors import printable

_PACKAGES = ("liveweights", "sglang", "torch", "transformers")


def doctor() -> None:
    """Show the versions, the device, and whether each hook fits this SGLang. Exits with 1 if there is a problem."""
    print(f"{'python':14}{platform.python_version()}")
    for package in _PACKAGES:
        print(f"{package:14}{_version(package)}")
    print(f"{'device':14}{_device()}\n", flush=True)
    if importlib.util.find_spec("sglang") is None:
        print("There is no SGLang here. A trainer needs none. To run a server: pip install 'liveweights[sglang]'")
        return

    from liveweights.server.diagnosis import findings

    found = list(findings())
    for finding in found:
        print(f"{finding.verdict:9}{printable(finding.text)}")
        if finding.advice:
            print(f"{'':9}-> {finding.advice}")
    if any(finding.verdict == "problem" for finding in found):
        sys.exit(1)
    print("\nNo problems found.")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _device() -> str:
    import torch

    if not torch.accelerator.is_available():
        return "cpu (no accelerator)"
    kind = torch.cuda.get_device_name() if torch.cuda.is_available() else torch.accelerator.current_accelerator()
    return f"{torch.accelerator.device_count()} x {kind}"
