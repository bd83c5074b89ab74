"""`liveweights history`: a line for each event. It imports no torch, so that it answers at once."""

from datetime import datetime
from typing import Annotated

import msgspec
import typer

from liveweights.cli.options import DEFAULT_URL, Key, Urls
from liveweights.trainer.client import Quorum, Server, history_of

_SECONDS = 10.0


def show(
    url: Urls = None,
    api_key: Key = None,
    last: Annotated[int | None, typer.Option(min=1, help="Only so many, the newest.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Every field, with a line for each event.")] = False,
) -> None:
    """Show the last commits, refusals, aborts, expiries, rollbacks and sleeps. Exits with 1 if a server is silent."""
    servers = [Server(each, api_key) for each in url or [DEFAULT_URL]]
    quorum = Quorum(servers=servers, needed=1, timeout=_SECONDS, patience=_SECONDS)
    for event in history_of(quorum)[-(last or 0) :]:
        when = datetime.fromtimestamp(event.time).astimezone().isoformat(" ", "seconds")
        where = f" {event.server}" if len(servers) > 1 else ""
        print(msgspec.json.encode(event).decode() if json else f"{when}{where} {event}")
    raise typer.Exit(bool(quorum.failed))
