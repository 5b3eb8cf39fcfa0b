"""Keys repeat, and newer versions replace waiting ones. The latest version of each key must arrive."""

import random
from typing import ClassVar

from tests.load.work import QueueWork

_FRAME_SIZES = (12, 12, 120)  # A large frame enters its queue while its commit syncs.
# Each frame draws from this many keys, and the range moves on. So a later version cannot hide every loss.
_LIVE_KEYS, _NEW_KEYS = 16, 4


class Keyed(QueueWork):
    TOPIC: ClassVar = {"Name": "keyed", "Dedupe": True, "Priorities": 3, "IdempotencyTTL": "1m"}

    def __init__(self, target, others):
        super().__init__(target, others)
        self.latest = {}  # This has the highest offset that has arrived for each key.
        self.seen = {}

    def publishers(self):
        return [lambda: self.publish_in_turn(self._frames())]

    def receive(self, messages, worker):
        for message in messages:
            key, offset = message["Key"], message["Offset"]
            assert offset >= self.latest.get(key, 0), "an older version came after a newer"
            self.latest[key], self.seen[offset] = offset, message["Payload"]

    def check(self):
        latest = {name.split()[0]: offset for offset, name in self.confirmed.items()}
        assert self.latest == latest, "the latest version of a key never came"
        assert self.seen.items() <= self.confirmed.items(), "a message came that was not published so"
        counts = self.counts()
        assert counts["replaced"], "no key was repeated"
        assert counts["acked"] + counts["replaced"] == counts["enqueued"] == len(self.confirmed)

    def summary(self):
        return f"{len(self.confirmed):,} versions of {len(self.latest):,} keys"

    def _frames(self):
        chance = random.Random(0)
        for number in self.target.rounds():
            size = _FRAME_SIZES[number % len(_FRAME_SIZES)]
            keys = [f"k{number * _NEW_KEYS + chance.randrange(_LIVE_KEYS)}" for _ in range(size)]
            names = [f"{key} {number}.{index}" for index, key in enumerate(keys)]
            messages = [
                {"Key": key, "Payload": name, "Priority": chance.randrange(3)}
                for key, name in zip(keys, names, strict=True)
            ]
            yield names, {"messages": messages, "receipt": f"r{number}"}
