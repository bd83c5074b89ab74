"""The SGLang plugin."""


def register() -> None:
    pass
