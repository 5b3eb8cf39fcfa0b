"""Opens the network listeners, with or without TLS."""

import errno
import ipaddress
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack

from ppmq.config.listeners import ListenerSettings
from ppmq.daemon.auth.authenticator import Authenticator
from ppmq.daemon.logs import log
from ppmq.daemon.net.acceptor import Acceptor
from ppmq.daemon.net.connection_limits import ConnectionLimits
from ppmq.daemon.net.layer import Receiver
from ppmq.daemon.net.socket_layer import SocketLayer
from ppmq.daemon.net.tls import Tls
from ppmq.protocol.errors import Error


async def open_listener(
    key: str,
    listener: ListenerSettings,
    authenticator: Authenticator,
    connection_limits: ConnectionLimits,
    protocol: Callable[[], Receiver],
) -> Acceptor:
    """Listen on the configured address. Each new connection starts with a slot in the waiting class."""

    def accept() -> SocketLayer:
        context = authenticator.tls_context(listener)
        return SocketLayer(Tls(protocol(), context) if context else protocol(), connection_limits)

    host, port = listener.host_and_port()
    try:
        sockets = _bind(host, port)
    except UnicodeError:
        raise Error(f"{key}: cannot listen on {listener.listen}: that is not the name of a host") from None
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise Error(f"{key}: cannot listen on {listener.listen}: {cause}") from None
    log.info("%s listens on %s%s", key, listener.listen, " with TLS" if listener.tls else "")
    is_local = all(ipaddress.ip_address(sock.getsockname()[0]).is_loopback for sock in sockets)
    if not (listener.tls or is_local):
        log.warning(
            "%s on %s has no Tls: passwords and messages cross the network unencrypted", key, listener.listen
        )
    return Acceptor(sockets, accept, connection_limits, speaks_frames=key == "Tcp" and not listener.tls)


def _bind(host: str, port: int) -> list[socket.socket]:
    """Listen on each address of the host, except those of a family that the kernel lacks."""
    found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    with ExitStack() as opened:
        sockets = []
        for family, *_, address in dict.fromkeys(found):
            try:
                sockets.append(opened.enter_context(socket.create_server(address, family=family)))
            except OSError as error:
                if error.errno != errno.EAFNOSUPPORT or len(found) == 1:
                    raise
        opened.pop_all()
    return sockets
