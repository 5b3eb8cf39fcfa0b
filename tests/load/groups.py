"""Two workers share the messages of groups, which must come in order and one at a time."""

import random
from collections import Counter
from typing import ClassVar

from tests.load.work import QueueWork

_FRAME_MESSAGES = 10
_LIVE_GROUPS = 20  # The range of groups moves on, so that groups begin and end all the time.
_BACKLOG = 300


class Groups(QueueWork):
    TOPIC: ClassVar = {"Name": "groups", "IdempotencyTTL": "1m"}
    WORKERS = 2

    def __init__(self, target, others):
        super().__init__(target, others)
        # These have, for each group, the number of the last message that was published and that was handled.
        self.published, self.handled = Counter(), Counter()
        self._handled_count = 0
        self._last_seen = Counter()  # This has the same for each worker and group.

    def publishers(self):
        return [lambda: self.publish_in_turn(self._frames())]

    def receive(self, messages, worker):
        for group, number in map(_place, messages):
            assert number <= self.handled[group] + 1, "a message came before the one ahead of it had ended"
            assert number >= self._last_seen[worker, group], "a group went backwards"
            self._last_seen[worker, group] = number

    def handle(self, messages):
        for group, number in map(_place, messages):
            if number > self.handled[group]:
                self.handled[group] = number
        self._handled_count += len(messages)

    def check(self):
        assert self.handled == self.published, "a group's last messages never came"
        assert self.counts()["acked"] == len(self.confirmed)

    def summary(self):
        return f"{len(self.confirmed):,} messages in {len(self.published):,} groups"

    def _frames(self):
        chance = random.Random(0)
        for number in self.target.rounds(lambda: len(self.confirmed) - self._handled_count > _BACKLOG):
            messages = []
            for _ in range(_FRAME_MESSAGES):
                group = f"g{number // 4 + chance.randrange(_LIVE_GROUPS)}"
                self.published[group] += 1
                messages.append({"OrderKey": group, "Payload": f"{group} {self.published[group]}"})
            frame = {"command": "PUBLISH2", "messages": messages, "receipt": f"r{number}"}
            yield [message["OrderKey"] for message in messages], frame


def _place(message):
    group, number = message["Payload"].split()
    return group, int(number)
