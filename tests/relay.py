"""This TCP relay on loopback stands for the network between a daemon and its database."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        self.flowing = threading.Event()  # While this is clear, bytes are held back.
        self.flowing.set()
        self.refusing = False
        self.requests = 0
        self._links = []
        threading.Thread(target=self._accept, daemon=True).start()

    def carry(self, url):
        return url.replace(f":{self._target[1]}/", f":{self.port}/")

    def cut(self):
        for link in list(self._links):
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._links.append(self._server)
        self.cut()
        self.flowing.set()
        for link in self._links:
            link.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._server.accept()[0]
                if self.refusing:
                    near.close()
                    continue
                far = socket.create_connection(self._target)
                self._links += (near, far)
                for ends in ((near, far, 1), (far, near, 0)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, asks):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                self.flowing.wait()
                self.requests += asks
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
