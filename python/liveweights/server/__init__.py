"""The SGLang plugin. Importing this module imports nothing of SGLang.

support.py decides whether this SGLang can be hooked, from the lists in hooks.py and needs.py. The other modules are
written against one interface, which the adapters in releases/ give to each release.
"""


def register() -> None:
    """The entry point that SGLang calls in each of its processes."""
    try:
        from liveweights.server.support import load

        load()
    except Exception as error:
        # SGLang logs a plugin's exceptions and starts anyway, half patched. It does let an exit through.
        raise SystemExit(f"liveweights cannot load: {error}") from error
