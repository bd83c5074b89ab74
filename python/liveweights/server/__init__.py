"""The SGLang plugin. Importing this module imports nothing of SGLang."""


def register() -> None:
    """The entry point that SGLang calls in each of its processes."""
    try:
        from liveweights.server.support import check_version

        check_version()

        from liveweights.server.hooks import install

        install()
    except Exception as error:
        # SGLang logs a plugin's exceptions and starts anyway, half patched. It does let an exit through.
        raise SystemExit(f"liveweights cannot load: {error}") from error
