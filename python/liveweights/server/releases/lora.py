"""A LoRA option that 1.0.1 has renamed. It is looked up here, since an `Adapter` serves only the required needs."""

from liveweights.server import probe


def max_loaded() -> int | None:
    """--max-host-loras, which was --max-loaded-loras."""
    options = probe.find("runtime_context:get_lora")()
    limit: int | None = options.max_host_loras if hasattr(options, "max_host_loras") else options.max_loaded_loras
    return limit
