"""`liveweights store`: look at and tend a version store."""

import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text
from typer.core import TyperGroup

from liveweights.cli.options import Adapter
from liveweights.errors import Kind, UpdateRefused, printable, some

if TYPE_CHECKING:
    from liveweights.store import Store


class _ListByDefault(TyperGroup):
    """Reads `liveweights store STORE` as `liveweights store list STORE`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, *ctx.help_option_names):
            args = ["list", *args]
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=_ListByDefault, no_args_is_help=True, help="Tend a version store. `liveweights store STORE` lists its versions."
)

Location = Annotated[str, typer.Argument(metavar="STORE", help="A folder or an fsspec URL.")]
Label = Annotated[str, typer.Argument(metavar="VERSION", help="The label of a version.")]
Options = Annotated[str, typer.Option(metavar="JSON", help="Passed to the fsspec file system.")]


@app.command("list")
def list_versions(location: Location, storage_options: Options = "{}", adapter: Adapter = None) -> None:
    """List versions, oldest first: the model's, and then each adapter's."""
    numbers = (Column(title, justify="right", no_wrap=True) for title in ("size", "changed", "age"))
    table = Table(Column("version", overflow="fold"), Column("digest", no_wrap=True), *numbers, "", box=None)
    rows = [
        (name + each.label, each)
        for name, store in _parts(location, storage_options, adapter)
        for each in store.versions()
    ]
    for label, version in rows:
        table.add_row(
            Text(printable(label)),
            version.digest,
            decimal(version.size),
            f"{version.changed:.2%}",
            _age(time.time() - version.time),
            " ".join(["keyframe"] * version.keyframe + ["pinned"] * version.pinned),
        )
    Console().print(table)


@app.command()
def prune(
    location: Location,
    keep: Annotated[int, typer.Option(min=1, help="How many of the newest versions to keep.")],
    abandoned_after: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="Also remove unfinished writes that are this old.")
    ] = 86400,
    storage_options: Options = "{}",
    adapter: Adapter = None,
) -> None:
    """Drop all but the newest and the pinned versions."""
    dropped = _not_empty(location, storage_options, adapter).prune(keep, abandoned_after=abandoned_after)
    typer.echo(f"Versions dropped: {len(dropped)}.")


@app.command()
def verify(
    location: Location,
    version: Annotated[str | None, typer.Argument(help="Only this version.")] = None,
    storage_options: Options = "{}",
    adapter: Adapter = None,
) -> None:
    """Rebuild every version and check it. Exits with 1 if any is damaged."""
    store = _open(location, storage_options, adapter)
    # A store that cannot be listed still has its damage reported.
    problems = store.verify(version)
    parts = [] if problems or version is not None else _parts(location, storage_options, adapter)
    if problems := problems + [name + problem for name, part in parts if name for problem in part.verify()]:
        typer.echo("\n".join(map(printable, problems)), err=True)
        raise typer.Exit(1)
    count = sum(len(part.versions()) for _, part in parts) or 1
    typer.echo(f"Versions checked: {count}. None is damaged.")


@app.command()
def export(
    location: Location,
    version: Label,
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    storage_options: Options = "{}",
    adapter: Adapter = None,
) -> None:
    """Write a version as a Hugging Face folder."""
    typer.echo(f"Exported {version!r} to {_open(location, storage_options, adapter).export(version, folder)}.")


@app.command()
def pin(location: Location, version: Label, storage_options: Options = "{}", adapter: Adapter = None) -> None:
    """Keep a version through every prune."""
    _open(location, storage_options, adapter).pin(version)
    typer.echo(f"Pinned {version!r}.")


@app.command()
def unpin(location: Location, version: Label, storage_options: Options = "{}", adapter: Adapter = None) -> None:
    """Let a prune drop a version again."""
    _open(location, storage_options, adapter).unpin(version)
    typer.echo(f"Unpinned {version!r}.")


def _open(location: str, storage_options: str, adapter: str | None) -> "Store":
    from liveweights.store import Store  # It brings torch, which --help should not wait for.

    try:
        options = {**json.loads(storage_options)}
    except (ValueError, TypeError) as error:
        raise UpdateRefused(f"--storage-options: expected a JSON object ({error}).", Kind.STORE) from error
    store = Store(location, options)
    return store if adapter is None else store.adapter(adapter)


def _parts(location: str, storage_options: str, adapter: str | None) -> list[tuple[str, "Store"]]:
    """The model and every adapter, or only the one that is named. Each has what is printed before its labels."""
    store = _open(location, storage_options, adapter)
    if adapter is None and (names := store.adapters()):
        return [("", store), *((f"{name}: ", store.adapter(name)) for name in names)]
    return [("", _not_empty(location, storage_options, adapter))]


def _not_empty(location: str, storage_options: str, adapter: str | None) -> "Store":
    """A mistyped path must not pass for a store in good order."""
    store = _open(location, storage_options, adapter)
    if not store.versions():
        hint = f" Give --adapter one of {some(map(repr, known))}." if (known := store.adapters()) else ""
        raise UpdateRefused(f"{store} has no versions.{hint}", Kind.STORE)
    return store


def _age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{int(seconds // length)} {unit}"
    return f"{max(int(seconds), 0)} s"
