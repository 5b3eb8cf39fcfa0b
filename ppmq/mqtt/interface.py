"""Defines what the state machine asks of its connection. No call blocks, or calls back."""

from typing import Protocol


class ClientConnection(Protocol):
    def take_slot(self, anonymous: bool) -> bool:
        """Count the client against Limits.Connections, and return whether there was room."""

    def check_password(self, user: str, password: str) -> None:
        """Start the check. Its outcome goes to `MqttStateMachine.checked`, and packets wait until then."""

    def has_room(self) -> bool:
        """Return whether more messages may be sent.

        After a no, `MqttStateMachine.wake` is called once they may.
        """

    def flush(self) -> None:
        """Write what `PacketEncoder.take` gives."""

    def wake(self) -> None:
        """Give the state machine a turn."""

    def warn(self, cause: str) -> None: ...
