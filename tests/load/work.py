"""Defines a kind of work, and what the kinds that go through a queue share."""

from collections import deque
from functools import partial

from tests.rig import COUNTS


class Work:
    TOPIC = None  # This is its entry in the config's Topics, if it needs one.

    def __init__(self, target, others):
        self.target, self.name = target, type(self).__name__
        self.steps = 0  # This grows as messages reach their reader.

    def set_up(self):
        """Make what must exist before anything is published."""

    def publishers(self):
        """Return functions, each for a thread, that end once the load is finishing."""
        return []

    def readers(self):
        """Return functions, each for a thread, that end once the target is closed."""
        return []

    def is_drained(self):
        """Return whether the daemon has nothing more for the readers."""
        raise NotImplementedError

    def check(self):
        raise NotImplementedError

    def summary(self):
        raise NotImplementedError

    def close(self):
        """End the clients that closing the target does not end."""


class QueueWork(Work):
    """Its publishers fill a topic, and its workers drain the queue of the subscriber `s`, or of its own."""

    WORKERS = 1

    def __init__(self, target, others):
        super().__init__(target, others)
        self.topic, [self.subscriber] = self.TOPIC["Name"], self.TOPIC.get("Subscribers", ["s"])
        self.confirmed = {}  # This has each message's name, by its offset.
        self.acked = set()  # The acks of these offsets were confirmed, to any of its workers.

    def readers(self):
        workers = (_Worker(self) for _ in range(self.WORKERS))
        return [partial(self.target.keep_connected, worker.work) for worker in workers]

    def receive(self, messages, worker):
        """Look at a delivery as it arrives."""

    def handle(self, messages):
        """Finish a delivery, just before it is acked."""

    def publish_in_turn(self, frames):
        """Send each frame until it is confirmed. A frame comes with the names of its messages."""
        current = next(frames, None)

        def talk(peer):
            nonlocal current
            while current:
                names, frame = current
                offsets = self.target.insist(peer, topic=self.topic, **frame)["offsets"]
                first = len(self.confirmed) + 1
                assert offsets == list(range(first, first + len(names))), "a frame was lost or stored twice"
                self.confirmed.update(zip(offsets, names, strict=True))
                current = next(frames, None)

        self.target.keep_connected(talk)

    def counts(self):
        topic = self.target.ask(command="STATS", topic=self.topic)["topics"][self.topic]
        counts = topic["subscribers"][self.subscriber]
        assert counts["enqueued"] == sum(counts[name] for name in COUNTS), counts
        return counts

    def is_drained(self):
        counts = self.counts()
        return not (counts["delayed"] or counts["ready"] or counts["in_flight"])


class _Worker:
    """Only a lost connection or a failure of the store excuses a second delivery, and never after an ack."""

    def __init__(self, work):
        self._work, self._target = work, work.target

    def work(self, peer):
        target, queue = self._target, {"topic": self._work.topic, "subscriber": self._work.subscriber}
        # For each offset, `sent` has how many failures there had surely been before it was sent.
        unacked, sent, failures = deque(), {}, target.store_failures()
        # Another worker's later ack proves nothing, since what this one reads may have been sent before it.
        acked = self._work.acked.copy()

        def receive():
            if not (messages := (peer.next_frame() or {}).get("messages")):
                raise ConnectionError("the daemon closed the connection")
            for offset in (message["Offset"] for message in messages):
                assert offset not in acked, "a message came again after a confirmed ack"
                assert offset not in sent or sent[offset] < target.store_failures(), "a message came twice"
                sent[offset] = failures
            self._work.receive(messages, self)
            unacked.append((messages, failures))

        target.insist(peer, command="SUBSCRIBE", **queue)
        while True:
            if not unacked:
                receive()
            (messages, before_delivery), before_ack = unacked.popleft(), target.store_failures()
            offsets = [message["Offset"] for message in messages]
            self._work.handle(messages)
            is_confirmed = target.try_once(peer, acks=offsets, **queue)
            while peer.pushed:  # These came ahead of the confirm.
                receive()
            failures = before_ack
            if is_confirmed and target.store_failures() == before_delivery:
                acked.update(offsets)
                self._work.acked.update(offsets)
            self._work.steps += bool(is_confirmed)
