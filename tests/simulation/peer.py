"""A client of the real NativeConnection, which checks that each frame gets one reply, in order."""

from collections import deque
from zlib import crc32

from msgspec import json

from ppmq.daemon.native.connection import NativeConnection
from ppmq.daemon.net.base_connection import CLOSED
from ppmq.protocol.errors import Code, Refused
from tests.simulation.transport import Transport


def ignore(_):
    pass


class _Connection(NativeConnection):
    """Frames are checked at the moment when they leave, even those that a dead client will never read."""

    def send(self, frame):
        self.peer.overhear(frame)
        super().send(frame)

    def work(self, engine):
        self.peer.simulator.take_time()
        return super().work(engine)


class Peer:
    """`hear` is given each frame that is pushed to it.

    A frame's callback is given a dict, a Refused, or None where the outcome is unknown. A frame without an id
    is given {} once the daemon must have handled it.
    """

    def __init__(self, simulator, hear):
        self.simulator, self._hear = simulator, hear
        self.connection = _Connection(simulator.connections)
        self.connection.peer = self
        self.transport = Transport(simulator.loop, simulator.random, self.connection)
        self.connection.connection_made(self.transport)
        self.waiting = (
            deque()
        )  # Each has a frame's id, its callback, and the engine's generation at the time.
        self.has_misbehaved = False  # It has stalled or died, so the daemon may close its connection.
        self._has_failed = self._is_gone = False
        self._last_id = 0

    def is_open(self):
        return not (self._is_gone or self.transport.is_half_closed or self.transport.is_closing())

    def tell(self, then=ignore, has_id=True, **fields):
        self._last_id += 1
        if has_id:
            fields["id"] = self._last_id
        self.waiting.append((fields.get("id"), then, self.simulator.generation))
        self.transport.send(json.encode(fields) + b"\n")

    def half_close(self):
        self.transport.is_half_closed = True

    def cut(self):
        self.has_misbehaved = True
        self.transport.cut()

    def stall(self, sending):
        self.has_misbehaved = True
        if sending:
            self.transport.stall_sending()
        else:
            self.transport.client_reads = False

    def resume(self):
        self.transport.client_sends = self.transport.client_reads = True

    def is_finished(self):
        return self.connection._transport is None and self.connection._state is CLOSED

    def finish(self):
        """The daemon has closed the connection, and has done all that it will do for it."""
        if not (self.has_misbehaved or self._has_failed):
            assert self.transport.is_half_closed, "the daemon closed the connection of a healthy client"
            self._pass_frames_without_id(is_sure=True)
            assert not self.waiting, f"frame {self.waiting[0][0]} got no reply"
        self.give_up()

    def give_up(self):
        self._is_gone = True
        while self.waiting:
            self.waiting.popleft()[1](None)

    def overhear(self, data):
        self.simulator.checksum = crc32(data, self.simulator.checksum)
        for frame in map(json.decode, data.splitlines()):
            if "ok" not in frame:
                self._hear(frame)
            elif "id" in frame:
                self._take_reply(frame)
            else:
                # Only a departed client's deferred frame may be dropped without any fault of that client's.
                assert self.has_misbehaved or frame["error"]["code"] == Code.QUEUE_FULL, frame
                self._has_failed = True

    def _take_reply(self, reply):
        self._pass_frames_without_id(is_sure=reply["ok"])
        assert self.waiting, f"reply {reply['id']} came twice"
        frame_id, then, _ = self.waiting.popleft()
        assert reply["id"] == frame_id, f"reply {reply['id']} came in place of {frame_id}"
        if reply["ok"]:
            engine = self.simulator.engine
            assert engine, "a reply outlived its failed commit"
            # Only what a restart would write again, from the log, may still wait for a commit.
            writes = engine.writes
            if self.simulator.last_ahead_commit == writes.commits:
                is_stored = "offsets" in reply and not writes.must_be_whole
            else:
                is_stored = not writes.pending or writes.pending == self.simulator.redoable
            assert is_stored and not writes.ahead, "a reply left before its commit"  # noqa: PT018
        else:
            self.simulator.events[reply["error"]["code"]] += 1
            reply = None if reply["error"]["code"] == Code.UNAVAILABLE else Refused(**reply["error"])
        then(None if self.transport.is_cut else reply)

    def _pass_frames_without_id(self, is_sure):
        while self.waiting and self.waiting[0][0] is None:
            _, then, generation = self.waiting.popleft()
            then({} if is_sure and generation == self.simulator.generation else None)
