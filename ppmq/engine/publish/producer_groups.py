"""The clients that answer for a group's transactions, and the checks that are sent to them."""

from msgspec import json

from ppmq.engine.core.client import Client


class ProducerGroups:
    def __init__(self) -> None:
        self._members: dict[str, dict[Client, None]] = {}

    def join(self, client: Client, group: str) -> None:
        client.producer_groups.add(group)
        self._members.setdefault(group, {})[client] = None

    def connect(self, client: Client) -> None:
        for group in list(client.producer_groups):
            self.join(client, group)

    def disconnect(self, client: Client) -> None:
        for group in client.producer_groups & self._members.keys():
            self._members[group].pop(client, None)
            if not self._members[group]:
                del self._members[group]

    def send_check(self, group: str, owner: str, transaction: str) -> None:
        """Ask one of the owner's clients in the group what became of a transaction. They take turns."""
        members = self._members.get(group, {})
        for client in members:
            if client.access.user == owner and client.sink.has_room():
                client.sink.send(json.encode({"check": transaction, "group": group}) + b"\n")
                members[client] = members.pop(client)
                return
