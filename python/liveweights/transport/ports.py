"""Ports for servers that listen only some time after their address is chosen."""

import socket

from liveweights.errors import ServerUnavailable


def reserve_port(host: str = "127.0.0.1", port: int = 0) -> socket.socket:
    """Hold a port while a server loads. Bound but not listening, it is given to nobody who asks for a free one.

    The server can still listen on it, if it sets SO_REUSEADDR.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        reservation.bind((host, port))
    except (OSError, OverflowError) as error:
        reservation.close()
        raise ServerUnavailable(f"Cannot start a server at {host}:{port}: {error}") from error
    return reservation
