"""Finds the sessions that want the messages of a topic name."""

from collections import Counter

from ppmq.engine.core.access import Access
from ppmq.engine.mqtt_sessions.acl import AclCache
from ppmq.engine.mqtt_sessions.session import SHARE, Session, Subscription, without_share
from ppmq.protocol.addresses import grants
from ppmq.protocol.filter_tree import FilterTree

_CACHE_WEIGHT = 50_000  # A unit of weight is about 64 bytes.
_RIGHTS_EFFORT = 6  # Matching a name against one user's rights takes about this many microseconds.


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

    __slots__ = ("own_qos", "qos", "shares", "width")

    def __init__(self) -> None:
        self.qos: dict[Session, int] = {}  # Each session has the highest QoS that it was granted.
        # With No Local, a session gets its own messages at this lower QoS, or for -1 not at all.
        self.own_qos: dict[Session, int] = {}
        self.shares: list[tuple[FilterMembers, list[Session]]] = []  # Each has the members that may read.
        self.width = 0  # This counts the sessions in all of the above.


NOBODY = Recipients()


class SubscriptionIndex:
    def __init__(self, acl: AclCache) -> None:
        self._acl = acl
        self._tree: FilterTree[dict[str, FilterMembers]] = FilterTree()
        self._weight = 0
        self._cache: dict[str, Recipients] = {}
        # Names that match the same filters, and that the same rights allow, share their Recipients.
        self._alike: dict[tuple[tuple[FilterMembers, ...], tuple[bool, ...]], Recipients] = {}
        self._rights: dict[FilterMembers, list[Access]] = {}  # These are the distinct rights of its members.
        self.effort = 0  # This grows with the work of finding recipients, and the router resets it.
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

    def recipients(self, name: str, most_width: int = 1 << 62) -> Recipients | None:
        """Return who gets this name's messages, or None if that may be more sessions than `most_width`."""
        if (found := self._cache.get(name)) is None:
            entries = tuple(
                entry
                for alike in (self._tree.match(name) if name else ())
                for entry in alike.values()
                if not name.startswith("$") or grants(without_share(entry.filter), name)
            )
            if sum([len(entry.members) for entry in entries]) > most_width:
                return None
            if self._weight > _CACHE_WEIGHT:
                self.clear_cache()
            self._weight += 8 + len(name) // 64
            found = self._cache[name] = self._find(name, entries) if entries else NOBODY
        return found if found.width <= most_width else None

    def clear_cache(self) -> None:
        for cache in (self._cache, self._alike, self._rights):
            cache.clear()
        self._weight = 0

    def _find(self, name: str, entries: tuple[FilterMembers, ...]) -> Recipients:
        acl = self._acl
        for entry in entries:
            if entry not in self._rights:
                self._rights[entry] = list(dict.fromkeys(map(acl.of, entry.members)))
        allowed = {access: access.may_read(name) for entry in entries for access in self._rights[entry]}
        self.effort += _RIGHTS_EFFORT * len(allowed)
        key = entries, tuple(allowed.values())
        if (found := self._alike.get(key)) is None:
            found = self._alike[key] = _collect(
                [(entry, [s for s in entry.members if allowed[acl.of(s)]]) for entry in entries]
            )
            self.effort += sum([len(entry.members) for entry in entries])
            self._weight += found.width + len(allowed) // 8
        return found


def _collect(readers_of: list[tuple[FilterMembers, list[Session]]]) -> Recipients:
    found = Recipients()
    granted, local = found.qos, dict[Session, int]()
    for entry, readers in readers_of:
        if entry.filter.startswith(SHARE):
            found.shares += [(entry, readers)] if readers else []
            continue
        for session in readers:
            subscription = entry.members[session]
            granted[session] = max(subscription.qos, granted.get(session, 0))
            if not subscription.no_local:
                local[session] = max(subscription.qos, local.get(session, 0))
    found.own_qos = {s: local.get(s, -1) for s, qos in granted.items() if local.get(s) != qos}
    found.width = len(granted) + sum(len(readers) for _, readers in found.shares)
    return found if found.width else NOBODY
