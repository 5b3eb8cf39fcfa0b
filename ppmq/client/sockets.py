"""These functions open a socket to the daemon and set its options, for whatever drives a channel."""

import socket
from collections.abc import Iterable

from ppmq.client.endpoint import Endpoint, has_tls


def dial(endpoint: Endpoint, seconds: float) -> socket.socket:
    """Return a connected socket that never blocks."""
    remote, context = endpoint.host_and_port(), endpoint.tls_context()
    connection = socket.create_connection(remote, seconds) if remote else socket.socket(socket.AF_UNIX)
    try:
        if remote:
            keep_alive(connection)
            if context:
                connection = context.wrap_socket(connection, server_hostname=remote[0])
        else:
            connection.settimeout(seconds)
            connection.connect(endpoint.address)
        connection.setblocking(False)
    except OSError:
        connection.close()
        raise
    return connection


def keep_alive(connection: socket.socket) -> None:
    """Have TCP notice within half a minute that the peer is gone, which is well within a receipt's life."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 10),
        (socket.TCP_KEEPINTVL, 5),
        (socket.TCP_USER_TIMEOUT, 25_000),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def would_block_errors(endpoints: Iterable[Endpoint]) -> tuple[type[OSError], ...]:
    """Return the errors by which a socket to one of these says that it is not ready yet."""
    if not any(map(has_tls, endpoints)):
        return (BlockingIOError,)
    import ssl

    return BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError
