"""What one server asks Ray for, where the user has not said."""

import argparse
from collections.abc import Mapping, Sequence

from liveweights.errors import Kind, UpdateRefused


def default_resources(flags: Sequence[object], cluster: Mapping[str, float]) -> dict[str, float]:
    """One CPU, and one GPU for each rank if Ray has GPUs. Servers that reserved none would all take the first.

    SGLang's own parser would cost an import of SGLang, so the few flags that count ranks are read here.
    """
    if not cluster.get("GPU"):
        return {"CPU": 1}
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for short, long in (("tp", "tensor"), ("pp", "pipeline"), ("dp", "data")):
        parser.add_argument(f"--{short}", f"--{short}-size", f"--{long}-parallel-size", type=int, default=1)
    parser.add_argument("--enable-dp-attention", action="store_true")
    parser.add_argument("--device")
    parser.add_argument("--config")
    try:
        found, _ = parser.parse_known_args(list(map(str, flags)))
    except argparse.ArgumentError as error:
        raise UpdateRefused(f"Cannot count a server's ranks: {error}.", Kind.RESOURCES) from None
    if found.device == "cpu":
        return {"CPU": 1}
    if found.config:
        message = 'A --config file may set the number of ranks, so give `resources`, such as {"GPU": 2}.'
        raise UpdateRefused(message, Kind.RESOURCES)
    # With DP attention the replicas share the TP ranks.
    return {"CPU": 1, "GPU": found.tp * found.pp * (1 if found.enable_dp_attention else found.dp)}
