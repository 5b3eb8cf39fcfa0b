"""Several publishers send frames once each. What is confirmed arrives, and no frame is torn or doubled."""

from functools import partial
from itertools import count
from typing import ClassVar
from zlib import crc32

from tests.load.work import QueueWork

_FRAME_MESSAGES = 7
_BACKLOG = 2000  # The publishers wait while this many are queued, so that the other kinds get their turn.
# With a padding of 2,000, a large frame is too large for the journal, and goes straight to LevelDB.
_LARGE_EVERY, _LARGE_FACTOR = 40, 60
_REFERENCES = [{}, {"Priority": 1}, {"Expires": "2200-01-01T00:00:00Z"}, {"Delay": "1ms"}, {}]


class Frames(QueueWork):
    TOPIC: ClassVar = {"Name": "frames", "Dedupe": True, "Priorities": 2, "Expire": True}

    def __init__(self, target, others):
        super().__init__(target, others)
        self._numbers, self.seen = count(), {}

    def publishers(self):
        return [partial(self.target.keep_connected, self._publish)] * 2

    def receive(self, messages, worker):
        for message in messages:
            assert message["Payload"] == self._payload(message["Key"])
            assert self.seen.setdefault(message["Offset"], message["Key"]) == message["Key"]

    def check(self):
        assert self.confirmed.items() <= self.seen.items(), "a confirmed message was lost"
        names = [self.seen.get(offset, "") for offset in range(1, len(self.seen) + 1)]
        frames = dict.fromkeys(name.split("-")[0] for name in names)
        whole = [f"{frame}-{index}" for frame in frames for index in range(_FRAME_MESSAGES)]
        assert names == whole, "a frame was torn or doubled"
        assert self.counts()["acked"] == len(names)

    def summary(self):
        return f"{len(self.confirmed):,} messages in frames"

    def _message(self, name):
        """The queue refers to the messages by every kind of reference."""
        fields = _REFERENCES[crc32(name.encode()) % len(_REFERENCES)]
        return {"Key": name, "Payload": self._payload(name), **fields}

    def _payload(self, name):
        is_large = int(name.partition("-")[0]) % _LARGE_EVERY == _LARGE_EVERY - 1
        return name + self.target.padding * (_LARGE_FACTOR if is_large else 1)

    def _publish(self, peer):
        for _ in self.target.rounds(lambda: len(self.confirmed) - len(self.seen) > _BACKLOG):
            frame = next(self._numbers)
            names = [f"{frame}-{index}" for index in range(_FRAME_MESSAGES)]
            if reply := self.target.try_once(peer, topic=self.topic, messages=[*map(self._message, names)]):
                for offset, name in zip(reply["offsets"], names, strict=True):
                    assert self.confirmed.setdefault(offset, name) == name, "an offset was given twice"
