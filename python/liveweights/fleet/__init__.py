"""SGLang servers as Ray actors. Needs the extra `[ray]`."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from liveweights.fleet.fleet import Fleet
    from liveweights.fleet.local import Loopback, local_ray
    from liveweights.fleet.member import MemberStatus

if importlib.util.find_spec("ray") is None:
    raise ModuleNotFoundError('liveweights.fleet needs Ray: pip install "liveweights[ray]"', name="ray")

__all__ = ["Fleet", "Loopback", "MemberStatus", "local_ray"]

# Every actor imports this package, and can do without torch.
_LAZY = {"Fleet": "fleet", "Loopback": "local", "local_ray": "local", "MemberStatus": "member"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
