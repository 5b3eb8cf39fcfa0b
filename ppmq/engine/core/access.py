"""What one client may do. A client of the Unix socket that no UnixUser entry limits has EVERYTHING."""

from msgspec import Struct, structs

from ppmq.config.users import Rights
from ppmq.protocol.addresses import BUILT_IN_TOPIC, covers, grants, matches, overlaps
from ppmq.protocol.errors import Code, Refused, quoted

ANONYMOUS = "$anonymous"  # All clients that have not logged in count as this one user.


def address(topic: str, route_key: str | None) -> str:
    if topic == BUILT_IN_TOPIC:
        return route_key or ""
    return f"{topic}/{route_key}" if route_key else topic


class Access(Struct, frozen=True):
    user: str
    publish: tuple[str, ...] = ()
    subscribe: tuple[str, ...] | None = None  # With None, it may read only from its subscribers' queues.
    deny: tuple[str, ...] = ()
    subscribers: tuple[str, ...] = ()  # It may act as these subscribers and cursors. "#" stands for all.
    admin: bool = False
    monitor: bool = False

    @classmethod
    def of(cls, user: str, rights: Rights) -> "Access":
        return cls(user, **{field.name: getattr(rights, field.name) for field in structs.fields(Rights)})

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


def _explicit(filters: tuple[str, ...]) -> tuple[str, ...]:
    """A leading wildcard never grants a `$` name."""
    return tuple(f for f in filters if not f.startswith(("+", "#")))


NOTHING = Access(ANONYMOUS)
EVERYTHING = Access("", publish=("#",), subscribe=("#", "$drops", "$control"), admin=True, monitor=True)
