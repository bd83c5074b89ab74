"""A custom loader that writes to SGLang's pool of adapters behind the plugin's back."""


def spoil(model, tensors):
    model.model.layers[1].self_attn.o_proj.B_buffer[:, 0, 0] += 1
