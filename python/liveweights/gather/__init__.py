"""From a trainer's model to named tensors: through FSDP, ZeRO-3, PEFT and other wrappers."""
