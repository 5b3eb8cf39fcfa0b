"""Implements sd_listen_fds(3), sd_notify(3) and sd_watchdog_enabled(3). Without systemd it does nothing."""

import logging
import os
import socket

from ppmq.protocol.errors import Error

_FIRST_FD = 3

log = logging.getLogger("ppmq")


def inherited_sockets() -> list[socket.socket]:
    """Return the listening sockets that systemd passed. Only the first call gets them."""
    pid, count = os.environ.pop("LISTEN_PID", None), os.environ.pop("LISTEN_FDS", "0")
    os.environ.pop("LISTEN_FDNAMES", None)
    if pid != str(os.getpid()):
        return []
    return [_listener(fd) for fd in range(_FIRST_FD, _FIRST_FD + int(count))]


def _listener(fd: int) -> socket.socket:
    advice = "The socket unit needs ListenStream= and Accept=no"
    try:
        listener = socket.socket(fileno=fd)
    except OSError as error:
        raise Error(f"cannot use descriptor {fd} from systemd: {error.strerror}. {advice}") from error
    if listener.type != socket.SOCK_STREAM or not listener.getsockopt(
        socket.SOL_SOCKET, socket.SO_ACCEPTCONN
    ):
        listener.close()
        raise Error(f"descriptor {fd} from systemd is not a listening stream socket. {advice}")
    listener.set_inheritable(False)
    return listener


def notify(state: str) -> None:
    """Tell systemd a state such as READY=1. It neither blocks nor raises."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(state.encode(), socket.MSG_DONTWAIT, address)
    except OSError as error:
        log.warning("cannot tell systemd %r: %s", state, error)


def watchdog_interval_s() -> float | None:
    """Return how often to send WATCHDOG=1, which is twice in each WatchdogSec, or None if nobody watches."""
    timeout_us = int(os.environ.get("WATCHDOG_USEC") or 0)
    pid = str(os.getpid())
    if not timeout_us or os.environ.get("WATCHDOG_PID", pid) != pid:
        return None
    return timeout_us / 2e6
