"""A heartbeat notices a frozen node. Its kernel keeps the connection alive, so only silence shows it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ppmq.client.core.channel import Channel

BEAT_SECONDS = 2.0
_SILENT_BEATS = 4


class Heartbeat:
    """It makes a channel with several addresses leave one that stays silent.

    It counts beats and not seconds, so the time for which this process was stopped does not count.
    """

    def __init__(self, channel: "Channel") -> None:
        self._channel = channel
        self._silences = 0
        self._allowed_silences = _SILENT_BEATS

    def start(self) -> None:
        self._silences = 0
        self._channel.call_later(BEAT_SECONDS, self._beat)

    def stop(self) -> None:
        self._channel.timers.pop(self._beat, None)

    def heard(self) -> None:
        self._silences, self._allowed_silences = 0, _SILENT_BEATS

    def _beat(self) -> None:
        channel = self._channel
        self._silences = self._silences + 1 if channel.can_fail_over() else 0
        if self._silences == 2:
            channel.send({"id": 0})  # No call has this id, so the reply is only a sign of life.
        if self._silences <= self._allowed_silences:
            channel.call_later(BEAT_SECONDS, self._beat)
            return
        # The next node gets more time, as our frame may just be slow to send or to answer.
        self._allowed_silences *= 2
        channel.fail_over("it does not answer")
