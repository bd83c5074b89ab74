"""The commands that act on servers. Torch and SGLang are imported late, so that `--help` answers at once."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

from liveweights.cli import doctor, history, status, store
from liveweights.cli.options import DEFAULT_URL, Adapter, Key, Urls, describe
from liveweights.protocol import InFlight, Receipt, Role

if TYPE_CHECKING:
    from liveweights import Publisher

app = typer.Typer(
    help="Atomic, checked weight updates for SGLang.", no_args_is_help=True, pretty_exceptions_enable=False
)
app.add_typer(store.app, name="store")
app.command("status")(status.show)
app.command("history")(history.show)
app.command("doctor")(doctor.doctor)

Checkpoint = Annotated[
    str, typer.Argument(help="A checkpoint folder, or a model's name on the hub. With --adapter, PEFT's folder.")
]
Partial = Annotated[bool, typer.Option(help="Keep the served values of the tensors that it lacks.")]
Policy = Annotated[InFlight, typer.Option(help="What running requests do at the commit.")]
Tags = Annotated[list[str] | None, typer.Option("--tag", help="weights, kv_cache or cuda_graph. By default, all.")]


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def serve(
    context: typer.Context,
    follow: Annotated[str | None, typer.Option(help="A store, whose newest version is served from the start.")] = None,
) -> None:
    """Start an SGLang server. Takes --model-path and any other flag of SGLang's."""
    if follow:
        os.environ["LIVEWEIGHTS_FOLLOW"] = follow
    from liveweights.server import launch

    launch.serve(context.args)


@app.command()
def push(
    checkpoint: Checkpoint,
    url: Urls = None,
    version: Annotated[str | None, typer.Option(help="The label. By default, the checkpoint's name.")] = None,
    partial: Partial = False,
    role: Role = "target",
    in_flight: Policy = "keep",
    api_key: Key = None,
    adapter: Adapter = None,
) -> None:
    """Serve a checkpoint, all or nothing."""
    from liveweights.transport.disk import Checkpoint

    with _publisher(url, api_key) as publisher:
        publisher.status()
        label = version or Path(os.path.abspath(checkpoint)).name
        if adapter is not None:
            return _report(publisher.publish(checkpoint, label, partial, role, in_flight, adapter=adapter))
        files = Checkpoint(checkpoint)
        with Progress(BarColumn(), DownloadColumn(), TransferSpeedColumn(), transient=True) as bar:
            task = bar.add_task("", total=sum(tensor.nbytes for tensor in files.tensors.values()))
            receipt = publisher.publish(
                files, label, partial, role, in_flight, progress=lambda size: bar.advance(task, size)
            )
    _report(receipt)


@app.command()
def check(
    checkpoint: Checkpoint,
    url: Urls = None,
    partial: Partial = False,
    role: Role = "target",
    api_key: Key = None,
    adapter: Adapter = None,
) -> None:
    """Say whether a push would be taken, and how, without changing anything. Exits with 1 if it would not."""
    with _publisher(url, api_key) as publisher:
        report = publisher.check(checkpoint, partial, role, adapter=adapter)
    print(report)
    sys.exit(not report.ok)


@app.command()
def verify(
    checkpoint: Checkpoint, url: Urls = None, role: Role = "target", api_key: Key = None, adapter: Adapter = None
) -> None:
    """Compare serving memory with a checkpoint. Lists the tensors that differ, and then exits with 1."""
    with _publisher(url, api_key) as publisher:
        publisher.status()
        different = publisher.verify(checkpoint, role, adapter=adapter)
    print(
        "\n".join([*different, f"{len(different)} tensors differ."]) if different else "Every tensor of it is served."
    )
    sys.exit(bool(different))


@app.command()
def rollback(url: Urls = None, in_flight: Policy = "keep", api_key: Key = None, adapter: Adapter = None) -> None:
    """Undo the last update."""
    with _publisher(url, api_key) as publisher:
        _report(publisher.rollback(in_flight, adapter=adapter))


@app.command()
def remove_adapter(
    name: Annotated[str, typer.Argument(help="As requests give it in lora_path.")],
    url: Urls = None,
    in_flight: Annotated[Literal["drain", "abort"], typer.Option(help="What its running requests do.")] = "drain",
    api_key: Key = None,
) -> None:
    """Stop serving a LoRA adapter."""
    with _publisher(url, api_key) as publisher:
        print(publisher.remove_adapter(name, in_flight))


@app.command()
def pull(
    version: Annotated[str | None, typer.Argument(help="By default, the newest.")] = None,
    url: Urls = None,
    store: Annotated[str | None, typer.Option(help="As the server sees it. By default, the one it follows.")] = None,
    in_flight: Policy = "keep",
    api_key: Key = None,
    adapter: Adapter = None,
) -> None:
    """Have the server load a version from a store."""
    with _publisher(url, api_key) as publisher:
        _report(publisher.pull(version, store, in_flight, adapter=adapter))


@app.command()
def sleep(
    url: Urls = None,
    tags: Tags = None,
    keep_weights: Annotated[bool, typer.Option(help="Keep a copy, so that waking needs no update.")] = False,
    api_key: Key = None,
) -> None:
    """Give the server's memory back."""
    with _publisher(url, api_key) as publisher:
        print(publisher.sleep(tags, keep_weights))


@app.command()
def wake(url: Urls = None, tags: Tags = None, api_key: Key = None) -> None:
    """Take the memory again."""
    with _publisher(url, api_key) as publisher:
        print(publisher.wake(tags))


@app.command()
def demo() -> None:
    """Start a server, and swap its weights while it answers."""
    from liveweights.cli import demo

    demo.run()


def _report(receipt: Receipt) -> None:
    """The publisher has logged the servers that missed the change."""
    print(describe(receipt))
    sys.exit(bool(receipt.failed))


def _publisher(urls: list[str] | None, api_key: str | None) -> "Publisher":
    from liveweights import Publisher

    return Publisher(urls or [DEFAULT_URL], delta=False, api_key=api_key)
