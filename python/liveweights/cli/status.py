"""`liveweights status`: a row for each server. It imports no torch, so that it answers at once."""

import contextlib
import sys
import time
from collections.abc import Mapping
from typing import Annotated

import msgspec
import typer
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from liveweights.cli.options import DEFAULT_URL, Key, Urls, printable
from liveweights.errors import Kind, LiveWeightsError, UpdateRefused
from liveweights.protocol import MAX_SECONDS, Status
from liveweights.trainer.client import Server, poll
from liveweights.trainer.recovery import ServedVersion, fleet_version

Answers = Mapping[Server, Status | LiveWeightsError]


def show(
    url: Urls = None,
    api_key: Key = None,
    json: Annotated[bool, typer.Option("--json", help="Every field, by URL. With --watch, a line a look.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date, until Ctrl-C.")] = False,
    interval: Annotated[float, typer.Option(help="Seconds between two looks.")] = 1.0,
    timeout: Annotated[float, typer.Option(help="Seconds that a server has to answer.")] = 5.0,
) -> None:
    """Show what each server is serving. Exits with 1 if one does not answer."""
    for name, seconds in (("--interval", interval), ("--timeout", timeout)):
        if not 0 < seconds <= MAX_SECONDS:
            raise UpdateRefused(f"{name}: expected a positive number of seconds, up to a week, got {seconds}.")
    servers = [Server(each, api_key) for each in url or [DEFAULT_URL]]
    # In a pipe, nothing is cut to fit a screen.
    console = Console() if sys.stdout.isatty() else Console(width=10_000)
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(servers, console, json, interval, timeout)
        return
    answers = poll(servers, timeout)
    errors = [answer for answer in answers.values() if isinstance(answer, LiveWeightsError)]
    if json:
        print(msgspec.json.format(_json(answers)).decode())
    elif len(errors) < len(answers):
        console.print(_table(answers))
    for error in errors:
        print(f"liveweights: {error}", file=sys.stderr)
    raise typer.Exit(int(bool(errors)))


def _watch(servers: list[Server], console: Console, json: bool, interval: float, timeout: float) -> None:
    in_place = console.is_terminal and not json
    with Live(console=console, auto_refresh=False) if in_place else contextlib.nullcontext() as live:
        while True:
            answers = poll(servers, timeout)
            errors = [_text(answer, "red") for answer in answers.values() if isinstance(answer, LiveWeightsError)]
            if json:
                print(_json(answers).decode(), flush=True)
            elif live:
                live.update(Group(_table(answers), *errors), refresh=True)
            else:
                console.print(Group(_table(answers), *errors))
            time.sleep(interval)


def _json(answers: Answers) -> bytes:
    return msgspec.json.encode(
        {
            server.url: answer if isinstance(answer, Status) else {"error": str(answer), "kind": answer.kind}
            for server, answer in answers.items()
        }
    )


def _table(answers: Answers) -> Table:
    fleet = fleet_version(answer for answer in answers.values() if isinstance(answer, Status))
    table = Table(box=None, pad_edge=False)
    for heading in ("server", "version", "digest", "memory", "last pause", "lag", "update"):
        table.add_column(heading, overflow="fold")
    for server, answer in answers.items():
        name = _text(server.url.removeprefix("http://"))
        if isinstance(answer, Status):
            table.add_row(name, *map(_text, _cells(answer, fleet)))
        else:
            table.add_row(name, _text("wrong key" if answer.kind == Kind.KEY else "no answer", "red"))
    return table


def _cells(status: Status, fleet: ServedVersion) -> list[str | None]:
    released = [tag for tag, state in status.memory.items() if state == "released"]
    update, following = status.transaction, status.following
    if following and following.error:
        lag = f"stuck: {following.error}"
    elif following and following.newest is None:
        lag = "empty store"
    elif following and following.behind:
        lag = f"{following.behind} behind"
    else:
        lag = "level" if fleet.is_on(status) else "differs"
    return [
        f"{status.version} (dummy)" if status.models["target"].dummy else status.version,
        status.digest,
        f"released: {', '.join(released)}" if released else status.weights,
        f"{status.last.pause_seconds * 1000:.1f} ms" if status.last else None,
        lag,
        f"{update.phase} {update.version or ''}, {update.seconds:.0f} s" if update else None,
    ]


def _text(value: object, style: str = "") -> Text:
    """A label is only text: neither markup nor an escape sequence."""
    return Text("-" if value is None else printable(str(value)), style)
