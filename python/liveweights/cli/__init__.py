"""The `liveweights` command."""

import sys

from liveweights.cli.commands import app
from liveweights.errors import LiveWeightsError


def main() -> None:
    try:
        app()
    except LiveWeightsError as error:
        sys.exit(f"liveweights: {error}")
