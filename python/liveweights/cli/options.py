"""The options and the ways of printing that several commands share."""

from typing import Annotated

import typer

from liveweights.protocol import Receipt

DEFAULT_URL = "http://127.0.0.1:30000"

Urls = Annotated[
    list[str] | None,
    typer.Option("--url", envvar="LIVEWEIGHTS_URL", help="A server. Repeat it for more.", show_default=DEFAULT_URL),
]
Adapter = Annotated[str | None, typer.Option(metavar="NAME", help="A LoRA adapter, in place of the model.")]
Key = Annotated[str | None, typer.Option(envvar="LIVEWEIGHTS_API_KEY", help="The server's admin key, or else its key.")]


def describe(receipt: Receipt) -> str:
    sent = f", {receipt.bytes_sent / 1e6:.1f} MB in {receipt.seconds:.3f} s" if receipt.bytes_sent else ""
    ignored = f" Ignored, as at start-up: {len(receipt.ignored)} tensors." if receipt.ignored else ""
    if receipt.adapter and receipt.version is None and receipt.digest is None:
        return f"The adapter {receipt.adapter!r} had no earlier version, and is removed."
    adapter = f" of the adapter {receipt.adapter!r}" if receipt.adapter else ""
    return (
        f'Serving version "{receipt.version}"{adapter}, digest {receipt.digest}{sent}. '
        f"Generation paused for {receipt.pause_seconds * 1000:.1f} ms.{ignored}"
    )
