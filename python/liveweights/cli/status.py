"""`liveweights status`."""

import msgspec

from liveweights.cli.options import DEFAULT_URL, Key, Urls


def show(url: Urls = None, api_key: Key = None) -> None:
    """Show what each server is serving."""
    from liveweights.protocol import Status
    from liveweights.trainer.client import Server

    for each in url or [DEFAULT_URL]:
        print(
            msgspec.json.format(msgspec.json.encode(Server(each, api_key).call("/weight_status", {}, Status))).decode()
        )
