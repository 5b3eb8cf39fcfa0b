"""What one client may do. A client of the Unix socket that no UnixUser entry limits has EVERYTHING."""

from msgspec import Struct

from ppmq.config.settings import Settings
from ppmq.config.users import Rights
from ppmq.protocol.addresses import BUILT_IN_TOPIC, covers, grants, matches, overlaps
from ppmq.protocol.errors import Code, Refused, quoted

ANONYMOUS = "$anonymous"  # All clients that have not logged in count as this one user.


def address(topic: str, route_key: str | None) -> str:
    if topic == BUILT_IN_TOPIC:
        return route_key or ""
    return f"{topic}/{route_key}" if route_key else topic


class Access(Struct, frozen=True, cache_hash=True):
    user: str
    publish: tuple[str, ...] = ()
    subscribe: tuple[str, ...] | None = None  # With None, it may read only from its subscribers' queues.
    deny: tuple[str, ...] = ()
    subscribers: tuple[str, ...] = ()  # It may act as these subscribers and cursors. "#" stands for all.
    admin: bool = False
    monitor: bool = False
    by_certificate: bool = False  # A certificate named the user, who therefore needs no password.

    @classmethod
    def of(cls, user: str, rights: Rights, client_id: str | None = None) -> "Access":
        """Give a client these rights, with its user's name for `%u`, and its MQTT client id for `%c`."""
        names = {"%u": None if user == ANONYMOUS else user, "%c": client_id}
        return cls(
            user,
            _filled(rights.publish, names),
            None if rights.subscribe is None else _filled(rights.subscribe, names),
            _filled(rights.deny, names, "+"),
            _filled(rights.subscribers, names),
            rights.admin,
            rights.monitor,
        )

    def may_publish(self, address: str) -> bool:
        return self._allows(self.publish, address)

    def may_read(self, address: str) -> bool:
        return self._allows(self.subscribe or (), address)

    def may_receive(self, address: str) -> bool:
        """Say whether it may have this address from the queue of a subscriber that it acts as."""
        return self._allows(("#",) if self.subscribe is None else self.subscribe, address)

    def receives_all(self, topic: str) -> bool:
        return self is EVERYTHING or self._covers(("#",) if self.subscribe is None else self.subscribe, topic)

    def receives_some(self, topic: str) -> bool:
        return self.reaches(("#",) if self.subscribe is None else self.subscribe, topic)

    def reads_some(self, topic: str) -> bool:
        return self.reaches(self.subscribe or (), topic)

    def reads_all(self, topic: str) -> bool:
        return self.subscribe is not None and self.receives_all(topic)

    def reaches(self, filters: tuple[str, ...], topic: str) -> bool:
        """Say whether the filters allow any address of this topic."""
        if topic == BUILT_IN_TOPIC:
            return bool(filters)
        whole = f"{topic}/#"
        if topic.startswith("$"):
            filters = _explicit(filters)
        return any(overlaps(f, whole) for f in filters) and not any(covers(f, whole) for f in self.deny)

    def acts_as(self, name: str) -> bool:
        return self.admin or name in self.subscribers or "#" in self.subscribers

    def publishes_all(self, topic: str) -> bool:
        return self is EVERYTHING or self._covers(self.publish, topic)

    def owns(self, owner: str) -> bool:
        return self.admin or owner == self.user

    def require(self, allowed: bool, deed: str) -> None:
        if not allowed:
            who = "a client that has not logged in" if self.user == ANONYMOUS else f"user {quoted(self.user)}"
            raise Refused(Code.DENIED, f"{who} may not {deed}")

    def _covers(self, filters: tuple[str, ...], topic: str) -> bool:
        if topic == BUILT_IN_TOPIC:
            return False  # No filter covers every `$` name.
        whole = f"{topic}/#"
        if topic.startswith("$"):
            filters = _explicit(filters)
        return any(covers(f, whole) for f in filters) and not any(overlaps(f, whole) for f in self.deny)

    def _allows(self, filters: tuple[str, ...], address: str) -> bool:
        return any(grants(f, address) for f in filters) and not any(matches(f, address) for f in self.deny)


class RightsTable:
    """Says which rights of the config each user has."""

    def __init__(self, settings: Settings) -> None:
        self.users = {user.name: user for user in settings.users}
        self._anonymous, self._any_user = settings.anonymous, settings.any_user

    def on_network(self, user: str) -> Rights | None:
        """Return the rights of a user who has proved to be that, or None if the config does not let it in."""
        if user.startswith("$"):
            return self._anonymous if user == ANONYMOUS else None
        if listed := self.users.get(user):
            return None if listed.is_local_only() else listed
        return self._any_user


def _filled(filters: tuple[str, ...], names: dict[str, str | None], fallback: str = "") -> tuple[str, ...]:
    """Replace the levels that are placeholders. Where a name is unfit, use `fallback`, or drop the filter."""
    filled = []
    for filter in filters:
        levels = filter.split("/")
        for index, level in enumerate(levels):
            if level in names:
                name = names[level]
                # As a first level, a name with a $ would reach the daemon's own topics.
                is_fit = name and not ({"/", "+", "#"} & set(name) or (index == 0 and name.startswith("$")))
                levels[index] = name if name and is_fit else fallback
                if not levels[index]:
                    break
        else:
            filled.append("/".join(levels))
    return tuple(filled)


def _explicit(filters: tuple[str, ...]) -> tuple[str, ...]:
    """A leading wildcard never grants a `$` name."""
    return tuple(f for f in filters if not f.startswith(("+", "#")))


NOTHING = Access(ANONYMOUS)
EVERYTHING = Access("", publish=("#",), subscribe=("#", "$drops", "$control"), admin=True, monitor=True)
