"""Defines what the state machine asks of its connection. No call blocks, or calls back."""

from typing import Protocol


class ClientConnection(Protocol):
    def take_slot(self, anonymous: bool) -> bool:
        """Count the client against Limits.Connections, and return whether there was room."""

    def proven_user(self) -> str | None:
        """Return the user that the connection itself shows, as by a certificate, or raise FatalProtocolError.

        None means that the client has to log in.
        """

    def takes_passwords(self) -> bool:
        """Return whether any password could be right."""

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

    def log_connect(self, details: str) -> None: ...

    def log_disconnect(self, cause: str) -> None: ...
