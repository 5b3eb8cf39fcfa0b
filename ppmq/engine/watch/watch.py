"""One client's watch on a filter, and how far behind the live flow it is."""

from ppmq.engine.core.access import EVERYTHING, Access, address
from ppmq.engine.core.client import Client, WatchOptions

_BEHIND_TOPICS = 256  # One watch can catch up on at most this many topics.


class Watch:
    __slots__ = ("_sees_all", "behind", "client", "listing", "lost", "options", "serial", "unbroken_from")

    def __init__(self, client: Client, options: WatchOptions) -> None:
        self.client = client
        self.serial = 0  # It gets only the events that have this serial or a later one.
        self._sees_all: tuple[Access, str, bool] | None = None
        self.reset(options)

    def reset(self, options: WatchOptions) -> None:
        self.options = options
        self.behind: dict[str, tuple[str, int]] = {}  # By topic, it catches up after this epoch and offset.
        self.lost = False  # It has missed something that no log has, and has not been told so yet.
        # While it is sent the retained values, this is the topic and route key of the last one, or empty.
        self.listing: tuple[str, str] | tuple[()] | None = () if options.retained else None
        self.unbroken_from: int | None = None  # It has had every live message since this serial of deltas.

    def sees_all(self, topic: str) -> bool:
        access = self.client.access
        if access is EVERYTHING:
            return True
        if self._sees_all is None or self._sees_all[0] is not access or self._sees_all[1] != topic:
            self._sees_all = (access, topic, access.reads_all(topic))
        return self._sees_all[2]

    def sees(self, topic: str, route_key: str) -> bool:
        return self.sees_all(topic) or self.client.access.may_read(address(topic, route_key))

    def fall_behind(self, topic: str, epoch: str, offset: int) -> None:
        self.unbroken_from = None
        if len(self.behind) < _BEHIND_TOPICS:
            self.behind[topic] = (epoch, offset)
        else:
            self.lose_position()

    def lose_position(self) -> None:
        self.lost, self.unbroken_from = True, None
        self.behind.clear()

    def needs_catch_up(self) -> bool:
        return self.lost or bool(self.behind) or self.listing is not None
