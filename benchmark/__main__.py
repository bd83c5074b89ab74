"""`python -m benchmark [NAME ...]` runs the benchmarks one after another, each in a process of its own."""

import subprocess
import sys

NAMES = [
    "update",
    "scale",
    "journal",
    "quantized",
    "twin",
    "adapter",
    "direct",
    "trillion",
    "routes",
    "sleep",
    "deltas",
]
NAMES += ["bucket", "link", "fleet", "decide", "gather_memory", "cuda"]

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"No benchmark is called {', '.join(unknown)}. There are: {', '.join(NAMES)}.")
failed = [name for name in sys.argv[1:] or NAMES if subprocess.call([sys.executable, "-m", f"benchmark.{name}"])]
sys.exit(f"These did not finish: {', '.join(failed)}." if failed else 0)
