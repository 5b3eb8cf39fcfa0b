"""Python's client has every node's address, and finds its own way through faults. Nothing is doubled."""

from functools import partial
from typing import ClassVar

import ppmq
from tests.load.target import PATIENCE_S
from tests.load.work import QueueWork


class PythonClients(QueueWork):
    TOPIC: ClassVar = {"Name": "clients", "IdempotencyTTL": "1h"}

    def __init__(self, target, others):
        super().__init__(target, others)
        self.received, self._epochs = {}, set()

    def set_up(self):
        self._client = ppmq.connect(self.target.address)
        self._messages = self._client.subscribe(self.topic, "s")

    def publishers(self):
        nodes = self.target.daemons
        return [
            partial(self._publish, "keyed", [node.address for node in nodes]),
            partial(self._publish, "plain", [node.socket for node in reversed(nodes)]),
        ]

    def readers(self):
        return [self._consume]

    def check(self):
        assert len(self._epochs) == 1
        assert sorted(self.confirmed) == list(range(1, len(self.confirmed) + 1))
        assert len(set(self.confirmed.values())) == len(self.confirmed), "a message was doubled"
        assert self.received == self.confirmed
        assert self.counts()["enqueued"] == len(self.confirmed)

    def summary(self):
        return f"{len(self.confirmed):,} by Python's client"

    def close(self):
        self._messages.close()
        self._client.close()

    def _publish(self, name, addresses):
        """The keyed one publishes its last message once more. The plain one relies on the client's resend."""
        is_keyed = name == "keyed"
        with ppmq.connect(",".join(addresses), timeout=PATIENCE_S) as mq:
            for number in self.target.rounds():
                for payload in (f"{name} {number}", f"{name} {max(0, number - 1)}")[: 1 + is_keyed]:
                    reply = mq.publish(self.topic, payload, idempotency_key=payload if is_keyed else None)
                    assert self.confirmed.setdefault(reply.offset, payload) == payload
                    self._epochs.add(reply.epoch)

    def _consume(self):
        for message in self._messages:
            assert self.received.setdefault(message.offset, message.payload) == message.payload
            message.ack()
            self.steps = len(self.received)
