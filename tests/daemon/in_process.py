"""Runs the engine loop and its connections in the test's process, with the clock in the test's hands."""

import asyncio
import socket
import time
from collections import deque
from contextlib import closing, suppress

import uvloop
from msgspec import json

from ppmq.daemon.auth.authenticator import Authenticator
from ppmq.daemon.engine_loop import EngineLoop
from ppmq.daemon.listening_clock import ListeningClock
from ppmq.daemon.native.connection import NativeConnection
from ppmq.daemon.net.base_connection import Connections
from ppmq.daemon.net.buffer_budget import BufferBudget
from ppmq.storage.memory import MemoryStore
from tests.engine.harness import HandClock, Host
from tests.rig import PATIENCE_S


class SlowStore(MemoryStore):
    """Each write moves the clock by `sync_s`, and is noted by its size."""

    def __init__(self, clock):
        super().__init__()
        self.clock, self.sync_s, self.written_bytes = clock, 0, []

    def write(self, batch, *rest):
        super().write(batch, *rest)
        self.written_bytes.append(sum(len(value or b"") for value in batch.values()))
        self.clock.tick(self.sync_s)


class Rig:
    """The event loop runs only within `until`."""

    def __init__(self, settings, held):
        self.clock, self.failures, self._held = HandClock(), [], held
        self.store, self.budget = SlowStore(self.clock), BufferBudget(settings.limits)
        self.run = held.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop)).run

        async def start():
            clock = ListeningClock(self.clock)
            return EngineLoop(self.store, settings, Host(), self.failures.append, clock)

        self.engine_loop = self.run(start())
        self.shared = Connections(
            self.engine_loop, self.budget, held.enter_context(closing(Authenticator(settings)))
        )
        held.callback(self.settle)
        held.callback(self.engine_loop.close)

    def until(self, condition):
        async def poll():
            deadline_s = time.monotonic() + PATIENCE_S
            while not (result := condition()):
                assert time.monotonic() < deadline_s, "the condition never held"
                await asyncio.sleep(0)
            return result

        return self.run(poll())

    def settle(self, passes=50):
        """Let the loop make enough passes for all that has been sent to take effect."""
        left = iter(range(passes, -1, -1))
        self.until(lambda: not next(left))

    def attach(self, sock, protocol):
        transport, made = self.run(self.engine_loop.loop.connect_accepted_socket(protocol, sock))
        self._held.callback(transport.abort)
        return made

    def connect(self):
        ours, theirs = socket.socketpair()
        self._held.enter_context(ours).setblocking(False)
        return Client(self, ours, self.attach(theirs, lambda: NativeConnection(self.shared)))

    def counts(self):
        return self.connect().ok(command="STATS")["topics"]["t"]["subscribers"]["s"]


class Client:
    def __init__(self, rig, sock, connection):
        self.rig, self.sock, self.connection = rig, sock, connection
        self._buffer, self.pushed, self.is_closed = bytearray(), deque(), False

    def send(self, **frame):
        """Hand the frame to the connection, so that it is there for the next turn whatever its size."""
        self.connection.data_received(json.encode(frame) + b"\n")

    def poll(self):
        """Return the next frame if it has arrived."""
        with suppress(BlockingIOError):
            while b"\n" not in self._buffer and not self.is_closed:
                self._buffer += (data := self.sock.recv(1 << 20))
                self.is_closed = not data
        line, found, rest = self._buffer.partition(b"\n")
        assert found or not self.is_closed, "the daemon closed the connection"
        if found:
            self._buffer = rest
            return json.decode(line)
        return None

    def read(self):
        return self.rig.until(self.poll)

    def ok(self, **frame):
        self.send(id=1, **frame)
        while "ok" not in (reply := self.read()):
            self.pushed.append(reply)
        assert reply["ok"], reply
        return reply

    def publish(self, *payloads):
        return self.ok(topic="t", messages=[{"Payload": payload} for payload in payloads])

    def take(self):
        return (self.pushed.popleft() if self.pushed else self.read())["messages"]
