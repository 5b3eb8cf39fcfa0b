"""Carries what the layers of a connection know about its client to the protocol on top of them."""

import asyncio
import socket
import struct
from typing import NamedTuple

from msgspec import Struct

from ppmq.daemon.net.connection_limits import ConnectionLimits, ConnectionSlot

_PEER_CREDENTIALS = struct.Struct("iII")  # The kernel's struct ucred has a pid, a uid and a gid.


class UnixCredentials(NamedTuple):
    """Says who a client of the Unix socket is, according to the kernel of its host."""

    pid: int
    uid: int
    account: str | None = None  # The user's name is set only if the client is on another node.


class ConnectionInfo(Struct):
    """All layers of one connection share this, and each fills in what it knows."""

    slot: ConnectionSlot
    node: str = ""  # This names the cluster node that relays the client, if one does.
    credentials: UnixCredentials | None = None  # A network client has none.
    # On a listener with UserFromCert, these are the common names of the client's verified certificate.
    common_names: tuple[str, ...] | None = None
    # A WebSocket sets this while its input so far ends with a whole message. No frame may go on from there.
    at_message_end: bool = False


def unix_connection_info(transport: asyncio.Transport, limits: ConnectionLimits) -> ConnectionInfo:
    """Describe a client of our own Unix socket, whose connection has no layers."""
    sock = transport.get_extra_info("socket")
    packed = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
    pid, uid, _ = _PEER_CREDENTIALS.unpack(packed)
    return ConnectionInfo(ConnectionSlot(limits, "", transport.abort), credentials=UnixCredentials(pid, uid))
