"""Finds the sessions that want the messages of a topic name."""

from collections import Counter

from ppmq.engine.mqtt_sessions.acl import AclCache
from ppmq.engine.mqtt_sessions.session import SHARE, Session, Subscription, without_share
from ppmq.protocol.addresses import grants
from ppmq.protocol.filter_tree import FilterTree

_CACHE_WEIGHT = 50_000  # A unit of weight is about 64 bytes.


class FilterMembers:
    """The sessions that have subscribed to one filter."""

    __slots__ = ("_next", "filter", "members")

    def __init__(self, filter: str) -> None:
        self.filter = filter
        self.members: dict[Session, Subscription] = {}
        self._next = 0

    def round_robin(self, eligible: list[Session]) -> Session:
        """Choose the member of a shared subscription that gets the next message."""
        self._next += 1
        return eligible[self._next % len(eligible)]


def eligible_members(readers: list[Session]) -> list[Session]:
    """Return the members of a shared subscription that are best placed to take its messages."""
    connected = [session for session in readers if session.sink]
    return [session for session in connected if not session.behind] or connected or readers


class Recipients:
    """Who gets the messages of one topic name."""

    __slots__ = ("own_qos", "qos", "shares")

    def __init__(self) -> None:
        self.qos: dict[Session, int] = {}  # Each session has the highest QoS that it was granted.
        # No Local lowers that for a session's own messages, where -1 means that it gets none.
        self.own_qos: dict[Session, int] = {}
        self.shares: list[tuple[FilterMembers, list[Session]]] = []  # Each has the members that may read.


NOBODY = Recipients()


class SubscriptionIndex:
    def __init__(self, acl: AclCache) -> None:
        self._acl = acl
        self._tree: FilterTree[dict[str, FilterMembers]] = FilterTree()
        self._weight = 0
        self._cache: dict[str, Recipients] = {}
        self.counts: Counter[str] = Counter()  # This counts the subscriptions of each user.

    def __bool__(self) -> bool:
        return bool(self._tree)

    def add(self, session: Session, filter: str, subscription: Subscription) -> None:
        alike = self._tree.setdefault(without_share(filter), {})
        entry = alike.get(filter) or alike.setdefault(filter, FilterMembers(filter))
        self.counts[session.entry.user] += session not in entry.members
        entry.members[session] = subscription
        self.clear_cache()

    def remove(self, session: Session, filter: str) -> None:
        alike = self._tree.setdefault(without_share(filter), {})
        del alike[filter].members[session]
        if not alike[filter].members:
            del alike[filter]
        if not alike:
            self._tree.remove(without_share(filter))
        self.counts[session.entry.user] -= 1
        self.clear_cache()

    def recipients(self, name: str) -> Recipients:
        return self._cache.get(name) or self._find(name)

    def clear_cache(self) -> None:
        self._cache.clear()
        self._weight = 0

    def _find(self, name: str) -> Recipients:
        found, may_read = Recipients(), self._acl.may_read
        granted, local = found.qos, dict[Session, int]()
        for alike in self._tree.match(name) if name else ():
            for entry in alike.values():
                if name.startswith("$") and not grants(without_share(entry.filter), name):
                    continue
                readers = [session for session in entry.members if may_read(session.entry.user, name)]
                if entry.filter.startswith(SHARE):
                    found.shares += [(entry, readers)] if readers else []
                    continue
                for session in readers:
                    subscription = entry.members[session]
                    granted[session] = max(subscription.qos, granted.get(session, 0))
                    if not subscription.no_local:
                        local[session] = max(subscription.qos, local.get(session, 0))
        found.own_qos = {s: local.get(s, -1) for s, qos in granted.items() if local.get(s) != qos}
        weight = 8 + len(name) // 64 + len(granted) + sum(len(readers) for _, readers in found.shares)
        if self._weight + weight > _CACHE_WEIGHT:
            self.clear_cache()
        self._weight += weight
        self._cache[name] = found if granted or found.shares else NOBODY
        return self._cache[name]
