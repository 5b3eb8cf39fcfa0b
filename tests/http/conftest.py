import json
import socket
from base64 import b64encode
from collections import deque
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection

import pytest

from tests.network_rig import EVERYONE, PASSWORD, dial, port_of, user
from tests.rig import PATIENCE_S, Peer, unused_port

pytest.importorskip("aiohttp")
wsproto = pytest.importorskip("wsproto")
events = pytest.importorskip("wsproto.events")


class Socket(Peer):
    """Acts as a Peer on /ws. `status` is that of the handshake."""

    def __init__(self, sock, host, headers):
        super().__init__(sock)
        self._codec, self._events = wsproto.WSConnection(wsproto.ConnectionType.CLIENT), deque()
        self.closed_with = self.pong = None
        self.emit(events.Request(host, "/ws", extra_headers=list(headers.items())))
        self.status = getattr(self.event(), "status_code", 101)

    def encode(self, event):
        return self._codec.send(event)

    def emit(self, event):
        self.sock.sendall(self.encode(event))

    def event(self):
        while not self._events:
            with suppress(ConnectionResetError):
                if data := self.sock.recv(1 << 20):
                    self._codec.receive_data(data)
                    self._events += self._codec.events()
                    continue
            return None
        return self._events.popleft()

    def send(self, **frame):
        self.emit(events.TextMessage(json.dumps(frame)))

    def read(self):
        pieces = []
        while event := self.event():
            if isinstance(event, events.CloseConnection):
                self.closed_with = event.code
                break
            if isinstance(event, events.Ping):
                with suppress(wsproto.utilities.LocalProtocolError, OSError):
                    self.emit(event.response())
            elif isinstance(event, events.Pong):
                self.pong = event.payload
            else:
                pieces.append(event.data)
                if event.message_finished:
                    return json.loads("".join(pieces))
        return None


@pytest.fixture
def site(serve, authority):
    """Starts a daemon with an Http listener and a user `ann`. It has `dial`, `ws`, `get` and `post`."""
    opened = []

    def start(tls=False, origins=(), **config):
        address = f"127.0.0.1:{unused_port()}"
        listener = {"Listen": address, "Origins": list(origins), **({"Tls": authority.tls} if tls else {})}
        daemon = serve(**{"Http": listener, "Users": [user("ann", **EVERYONE)], **config})

        def dial_site():
            opened.append(dial(port_of(daemon, "Http"), authority.context() if tls else None))
            opened[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return opened[-1]

        def get(path):
            sock = dial_site()
            sock.sendall(f"GET {path} HTTP/1.1\r\nHost: {address}\r\n\r\n".encode())
            with sock.makefile("rb") as response:
                return int(response.read().split()[1])

        def request(method, path, body=None, name="ann", **headers):
            """Return the status, the text and the headers of the response."""
            if name:
                headers["Authorization"] = f"Basic {b64encode(f'{name}:{PASSWORD}'.encode()).decode()}"
            with closing(HTTPConnection(address, timeout=PATIENCE_S)) as connection:
                connection.request(method, path, body, headers)
                response = connection.getresponse()
                return response.status, response.read().decode(), response.headers

        daemon.request, daemon.post = request, partial(request, "POST")
        daemon.address, daemon.dial, daemon.get = address, dial_site, get
        daemon.ws = lambda host=address, **headers: Socket(dial_site(), host, headers)
        return daemon

    yield start
    for sock in opened:
        sock.close()
