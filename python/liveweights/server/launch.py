"""Runs SGLang's HTTP server in this process: `python -m liveweights.server.launch [any SGLang flag]`."""

import gc
import importlib.util
import multiprocessing
import os
import sys

from liveweights.server import cpu, register, support


def serve(argv: list[str]) -> None:
    """Serve until stopped, on an accelerator where there is one and on the CPU platform otherwise."""
    # Collecting during SGLang's imports finds nothing, and takes a sixth of their time.
    gc.disable()
    _load_plugin()
    from sglang.launch_server import run_server
    from sglang.srt.platforms import current_platform
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.utils import kill_process_tree

    load_plugins()
    server_args = prepare_server_args(argv)
    gc.freeze()
    gc.enable()
    # A draft's schedulers have to import Triton afresh, as an interpreter.
    if type(current_platform).__module__ == cpu.PLATFORM_MODULE and server_args.speculative_algorithm is None:
        _fork_workers()
    try:
        run_server(server_args)
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


def _load_plugin() -> None:
    """Stop, rather than serve with stock's updates, unless SGLANG_PLUGINS asks for just that."""
    os.environ[support.LAUNCHER] = "1"
    if importlib.util.find_spec("sglang") is None:
        raise SystemExit("liveweights cannot serve without SGLang. Install it: pip install 'liveweights[sglang]'")
    if "liveweights_cpu" in (selected := support.selected_plugins()) and "liveweights" not in selected:
        return
    if reason := support.why_sglang_skips_us():
        raise SystemExit(f"liveweights cannot load: {reason} {support.WITHOUT}")
    register()


def _fork_workers() -> None:
    """Let the workers share this process's imports, which are nearly all of a small model's start-up.

    SGLang spawns them because a device's context does not survive a fork. Here there is none, and when the workers
    start this process has served nothing and run no torch operation large enough to start OpenMP's threads.
    """
    from sglang.srt.entrypoints import engine

    configure = engine._set_envs_and_config

    def configure_for_fork(server_args: object) -> None:
        configure(server_args)
        multiprocessing.set_start_method("fork", force=True)

    engine._set_envs_and_config = configure_for_fork
    # The DP controller starts its own workers from threads, where a fork could copy a held lock.
    os.register_at_fork(after_in_child=lambda: multiprocessing.set_start_method("spawn", force=True))


if __name__ == "__main__":
    serve(sys.argv[1:])
