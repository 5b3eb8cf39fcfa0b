"""The daemon's own topics, `$drops` and `$control`. They have no log, so a watcher that lags misses some."""

from collections.abc import Sequence
from itertools import groupby

from msgspec import json

from ppmq.engine.core.client import Client

DROPS, CONTROL = "$drops", "$control"
NAMES = DROPS, CONTROL


class SystemTopics:
    def __init__(self) -> None:
        # Each topic has its watchers, and how many messages each of them has missed.
        self._watchers: dict[str, dict[Client, int]] = {name: {} for name in NAMES}
        self._drops: dict[tuple[str, str, str], list[int]] = {}
        self._controls: list[tuple[str, str | None]] = []

    def watch(self, client: Client, name: str) -> None:
        client.system_topics.add(name)
        self._watchers[name].setdefault(client, 0)

    def unwatch(self, client: Client, name: str) -> None:
        if name in client.system_topics:
            client.system_topics.remove(name)
            self._watchers[name].pop(client, None)

    def connect(self, client: Client) -> None:
        for name in list(client.system_topics):
            self.watch(client, name)

    def disconnect(self, client: Client) -> None:
        for name in list(client.system_topics):
            self.unwatch(client, name)

    def apply_rights(self, client: Client) -> None:
        for name in [name for name in client.system_topics if not client.access.may_read(name)]:
            self.unwatch(client, name)

    def dropped(self, topic: str, subscriber: str, reason: str, offsets: Sequence[int]) -> None:
        if self._watchers[DROPS]:
            self._drops.setdefault((topic, subscriber, reason), []).extend(offsets)

    def control(self, payload: str, node: str | None = None) -> None:
        """Publish to the clients that this node relays, or with None, to all."""
        self._controls.append((payload, node))

    def flush(self) -> None:
        """Send what has collected. Call this only right after a commit, so that the drops are durable."""
        if self._drops:
            events = [
                json.encode({"topic": topic, "subscriber": subscriber, "reason": reason, "offsets": offsets})
                for (topic, subscriber, reason), offsets in self._drops.items()
            ]
            self._send(DROPS, [event.decode() for event in events], sum(map(len, self._drops.values())))
            self._drops.clear()
        if self._controls:
            for node, run in groupby(self._controls, key=lambda control: control[1]):
                payloads = [payload for payload, _ in run]
                self._send(CONTROL, payloads, len(payloads), node)
            self._controls.clear()

    def _send(self, topic: str, payloads: list[str], count: int, node: str | None = None) -> None:
        frame = {"topic": topic, "messages": [{"Payload": payload} for payload in payloads]}
        watchers, usual = self._watchers[topic], json.encode(frame) + b"\n"
        for client, missed in watchers.items():
            if node is not None and client.node != node:
                continue
            if client.sink.keeps_up():
                client.sink.send(json.encode({**frame, "missed": missed}) + b"\n" if missed else usual)
                watchers[client] = 0
            else:
                watchers[client] += count
