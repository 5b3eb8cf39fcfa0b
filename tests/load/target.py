"""Reaches whichever of the daemons answers, and dials again after every fault."""

import socket
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from itertools import count
from json import JSONDecodeError
from threading import Event

from tests.load.store_failures import StoreFailures
from tests.rig import Peer

PATIENCE_S = 60
_RETRY_S = 0.02
_PASSING_REFUSALS = ("unavailable", "disk_full", "mqtt")


class Target:
    def __init__(self, daemons, padding, pause_s):
        self.daemons, self.padding, self._pause_s = daemons, "." * padding, pause_s
        self.address = ",".join(getattr(daemon, "address", daemon.socket) for daemon in daemons)
        self.finishing = Event()  # Once this is set, publishers begin nothing new.
        self.closed = Event()
        self.refusals, self.lost_connections = Counter(), 0
        self._sockets, self._dials = set(), count()
        self.store_failures = StoreFailures(daemons)

    def rounds(self, is_ahead=lambda: False):
        """Count from 0 for a publisher until the load is finishing, and wait while it is too far ahead."""
        for number in count():
            while is_ahead() and not self.finishing.wait(0.01):
                pass
            if self.finishing.wait(self._pause_s):
                return
            yield number

    def keep_connected(self, talk, dial=lambda daemon: Peer(daemon.socket)):
        """Call `talk` with one new connection after another, and return what it returns in the end.

        A connection that stays open and silent is a failure, which a new one would hide.
        """
        while not self.closed.is_set():
            daemon = self.daemons[next(self._dials) % len(self.daemons)]
            try:
                with closing(dial(daemon)) as peer, self._tracking(peer.sock):
                    return talk(peer)
            except TimeoutError:
                raise
            except (OSError, JSONDecodeError):  # A kill may cut a line short.
                self.lost_connections += not self.closed.is_set()
            time.sleep(_RETRY_S)
        return None

    def try_once(self, peer, **frame):
        """Return the reply, or None after a refusal that passes. Any other refusal is a failure."""
        if (reply := peer.ask(**frame))["ok"]:
            return reply
        self.note_refusal(reply["error"]["code"], reply)
        return None

    def insist(self, peer, **frame):
        while not (reply := self.try_once(peer, **frame)):
            pass
        return reply

    def ask(self, **frame):
        return self.keep_connected(lambda peer: self.insist(peer, **frame))

    def note_refusal(self, code, refusal):
        assert code in _PASSING_REFUSALS, refusal
        self.refusals[code] += 1
        time.sleep(_RETRY_S)

    def close(self):
        self.finishing.set()
        self.closed.set()
        for sock in list(self._sockets):
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _tracking(self, sock):
        sock.settimeout(PATIENCE_S)
        self._sockets.add(sock)
        try:
            if self.closed.is_set():
                raise ConnectionError("the load has ended")
            yield
        finally:
            self._sockets.remove(sock)
