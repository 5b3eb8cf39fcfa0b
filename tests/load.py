"""Keeps a real daemon busy with publishers and a worker until it ends, and checks what they saw."""

import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count

from tests.rig import eventually

CONFIG = {
    "Subscribers": [{"Name": "s", "MaxInFlight": 200}],
    "Topics": [{"Name": "t", "Subscribers": ["s"], "Dedupe": True, "Priorities": 2, "Expire": True}],
}
_FRAME_MESSAGES = 7


class Load:
    def __init__(self, daemon, padding=0):
        self._daemon, self._padding, self._frames = daemon, "." * padding, count()
        self.confirmed, self.seen, self._acked = {}, {}, set()  # Each is keyed by offset.
        self.refusals = []

    @contextmanager
    def running(self):
        """End the daemon within the block."""
        with ThreadPoolExecutor(4) as pool:
            futures = [pool.submit(self._consume, self._daemon.connect().subscribe())]
            futures += [pool.submit(self._publish, self._daemon.connect()) for _ in range(3)]
            try:
                yield
            finally:
                self._daemon.stop()
        for future in futures:
            future.result()

    def await_confirms(self, more):
        goal = len(self.confirmed) + more
        eventually(lambda: len(self.confirmed) >= goal)

    def check(self):
        """All that was confirmed has arrived under its offset, every frame is whole, and none came twice."""
        eventually(lambda: not self._daemon.counts()["delayed"])
        self._note(self._daemon.connect().subscribe().drain())
        assert self.confirmed.items() <= self.seen.items()
        names = [self.seen[offset] for offset in range(1, len(self.seen) + 1)]
        frames = dict.fromkeys(name.split("-")[0] for name in names)
        assert names == [f"{frame}-{index}" for frame in frames for index in range(_FRAME_MESSAGES)]
        assert self._daemon.counts()["acked"] == len(names)

    def _message(self, name):
        """Refer to the messages by each kind of reference in rotation."""
        kinds = [{}, {"Priority": 1}, {"Expires": "2200-01-01T00:00:00Z"}, {"Delay": "1ms"}, {}]
        return {"Key": name, "Payload": name + self._padding, **kinds[hash(name) % len(kinds)]}

    def _publish(self, peer):
        with suppress(OSError, ValueError):
            for frame in self._frames:
                names = [f"{frame}-{index}" for index in range(_FRAME_MESSAGES)]
                if (reply := peer.publish(*map(self._message, names)))["ok"]:
                    self.confirmed.update(zip(reply["offsets"], names, strict=True))
                else:
                    self.refusals.append(reply["error"]["code"])
                    time.sleep(0.01)

    def _consume(self, worker):
        """A failure of the store takes back what is in flight. Nothing else excuses a second delivery."""
        # For each offset, `sent` has how many failures there had surely been before it was sent.
        unacked, sent = deque(), {}
        failures = self._failures()

        def receive():
            if frame := worker.next_frame():
                self._note(frame["messages"])
                offsets = [message["Offset"] for message in frame["messages"]]
                assert all(sent[offset] < self._failures() for offset in offsets if offset in sent)
                sent.update(dict.fromkeys(offsets, failures))
                unacked.append((offsets, failures))
            return frame

        with suppress(OSError, ValueError):
            while unacked or receive():
                (offsets, before_delivery), before_ack = unacked.popleft(), self._failures()
                is_confirmed = worker.ask(acks=offsets, **worker.queue)["ok"]
                while worker.pushed:  # These came ahead of the confirm.
                    receive()
                failures = before_ack
                if is_confirmed and self._failures() == before_delivery:
                    self._acked.update(offsets)

    def _failures(self):
        return self._daemon.log().count("reopening the store")

    def _note(self, messages):
        for message in messages:
            assert message["Offset"] not in self._acked, "it came again after a confirmed ack"
            assert message["Payload"] == message["Key"] + self._padding
            assert self.seen.setdefault(message["Offset"], message["Key"]) == message["Key"]
