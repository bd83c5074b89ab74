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

from liveweights.cli.options import DEFAULT_URL, Key, Urls
from liveweights.errors import Kind, LiveWeightsError, UpdateRefused, printable
from liveweights.protocol import MAX_SECONDS, Following, Status
from liveweights.trainer.client import Server, poll
from liveweights.trainer.recovery import ServedVersion, as_adapter, fleet_version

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
    """Under each server are the adapters that any of them has or follows."""
    statuses = [answer for answer in answers.values() if isinstance(answer, Status)]
    adapters = {name for s in statuses for name in (*s.adapters, *(s.following.adapters if s.following else ()))}
    fleet, of_adapters = (
        fleet_version(statuses),
        {name: fleet_version(statuses, None, name) for name in sorted(adapters)},
    )
    table = Table(box=None, pad_edge=False)
    for heading in ("server", "version", "digest", "memory", "last pause", "lag", "update"):
        table.add_column(heading, overflow="fold")
    for server, answer in answers.items():
        name = _text(server.url.removeprefix("http://"))
        if not isinstance(answer, Status):
            table.add_row(name, _text("wrong key" if answer.kind == Kind.KEY else "no answer", "red"))
            continue
        table.add_row(name, *map(_text, _model_cells(answer, fleet)))
        for adapter, version in of_adapters.items():
            table.add_row(_text(f"  adapter {adapter}"), *map(_text, _adapter_cells(answer, adapter, version)))
    return table


def _model_cells(status: Status, fleet: ServedVersion) -> list[str | None]:
    released = [tag for tag, state in status.memory.items() if state == "released"]
    return [
        f"{status.version} (dummy)" if status.models["target"].dummy else status.version,
        status.digest,
        f"released: {', '.join(released)}" if released else status.weights,
        *_progress(status, None, status.following, fleet),
    ]


def _adapter_cells(status: Status, name: str, fleet: ServedVersion) -> list[str | None]:
    served, following = status.adapters.get(name), status.following and status.following.adapters.get(name)
    status = as_adapter(status, name)
    memory = f"rank {served.rank}{', pinned' * served.pinned}" if served else "absent"
    return [status.version, status.digest, memory, *_progress(status, name, following, fleet)]


def _progress(
    status: Status, adapter: str | None, following: Following | None, fleet: ServedVersion
) -> list[str | None]:
    """The last three columns. An adapter's first version has no row while it is staged, so the model's shows it."""
    if following and following.error:
        lag = f"stuck: {following.error}"
    elif following and following.newest is None and not following.adapters:
        lag = "empty store"
    elif following and following.behind:
        lag = f"{following.behind} behind"
    else:
        lag = "level" if fleet.is_on(status) else "differs"
    last, update = status.last, status.transaction
    row = update.adapter if update and update.adapter in status.adapters else None
    return [
        f"{last.pause_seconds * 1000:.1f} ms" if last and last.adapter == adapter else None,
        lag,
        f"{update.phase} {update.version or ''}, {update.seconds:.0f} s" if update and row == adapter else None,
    ]


def _text(value: object, style: str = "") -> Text:
    """A label is only text: neither markup nor an escape sequence."""
    return Text("-" if value is None else printable(str(value)), style)
