"""What a conversation asks of its connection. No call blocks, or calls back."""

from typing import Protocol


class ClientConnection(Protocol):
    def take_slot(self, anonymous: bool) -> bool:
        """Whether Limits.Connections has room for it."""

    def check_password(self, user: str, password: str) -> None:
        """Start the check. Its outcome goes to `MqttStateMachine.checked`, and packets wait until then."""

    def has_room(self) -> bool:
        """For more messages. After a no, `MqttStateMachine.wake` is called once there is."""

    def flush(self) -> None:
        """Write what `PacketEncoder.take` gives."""

    def wake(self) -> None:
        """Give the conversation a turn."""

    def warn(self, cause: str) -> None: ...
