"""What several commands share."""

from typing import Annotated

import typer

DEFAULT_URL = "http://127.0.0.1:30000"

Urls = Annotated[
    list[str] | None,
    typer.Option("--url", envvar="LIVEWEIGHTS_URL", help="A server. Repeat it for more.", show_default=DEFAULT_URL),
]
Key = Annotated[str | None, typer.Option(envvar="LIVEWEIGHTS_API_KEY", help="The server's admin key, or else its key.")]


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
