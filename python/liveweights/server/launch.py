"""Runs SGLang's HTTP server in this process: `python -m liveweights.server.launch [any SGLang flag]`."""

import os
import sys


def serve(argv: list[str]) -> None:
    """Serve until stopped, on an accelerator where there is one and on the CPU platform otherwise."""
    from sglang.launch_server import run_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.utils import kill_process_tree

    load_plugins()
    server_args = prepare_server_args(argv)
    try:
        run_server(server_args)
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


if __name__ == "__main__":
    serve(sys.argv[1:])
