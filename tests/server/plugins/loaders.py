"""For --custom-weight-loader."""


def load_doubled(model, tensors):
    """Takes halved values under names that the model does not have. The name `fail` raises."""
    for name, tensor in tensors:
        if name == "fail":
            raise RuntimeError("the loader was told to fail")
        model.load_weights([(name.removeprefix("half."), tensor * 2)])
