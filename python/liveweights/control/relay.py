"""Taking one stream from a publisher on another node, and passing it through a ring to every server on this one.

It runs beside the HTTP server and knows nothing of transactions: this server's ranks read the ring as the others do.
"""

import asyncio
import contextlib
import socket

from liveweights.control.service import Service
from liveweights.errors import Kind, UpdateRefused
from liveweights.protocol import Done, Relay
from liveweights.transport import tcp
from liveweights.transport.ring import Ring, RingSender


async def relay(service: Service, request: Relay) -> Done:
    await asyncio.to_thread(_relay, request, service.replicas.settings.timeout)
    return Done("The stream has ended.")


def _relay(request: Relay, timeout: float) -> None:
    try:
        with (
            socket.create_connection((request.address, request.port), timeout) as publisher,
            contextlib.closing(Ring()) as ring,
            contextlib.closing(RingSender(ring, request.patience)) as sender,
        ):
            tcp.forward(publisher, request.token, sender)
    except (OSError, UnicodeError) as error:
        message = f"The stream from the publisher at {request.address}:{request.port} failed: {error}."
        raise UpdateRefused(message, Kind.RELAY) from error
