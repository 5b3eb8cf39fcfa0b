"""What the current settings allow each session. A session has rights also while it is offline."""

from collections.abc import Callable
from functools import lru_cache

from ppmq.config.settings import Settings
from ppmq.engine.core.access import Access, RightsTable
from ppmq.engine.mqtt_sessions.session import BRIDGE_USER, Session
from ppmq.protocol.limits import MIB

_CACHED_ANSWERS = 2048
_SESSION_BYTES = 64 * MIB
_UNLIMITED = 1 << 62


class AclCache:
    def __init__(self, settings: Settings) -> None:
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.settings, self._rights = settings, RightsTable(settings)
        self.users = self._rights.users
        self.bridges = {bridge.session_id(): bridge for bridge in settings.bridges}
        self._of_sessions: dict[Session, Access] = {}
        # This returns an equal Access that is already in use, so that sessions with the same rights share it.
        self._shared: Callable[[Access], Access] = lru_cache(_CACHED_ANSWERS)(lambda access: access)
        self.may_read: Callable[[Access, str], bool] = lru_cache(_CACHED_ANSWERS)(Access.may_read)
        self.may_publish: Callable[[Access, str], bool] = lru_cache(_CACHED_ANSWERS)(Access.may_publish)
        default_bytes = min(_SESSION_BYTES, (settings.max_disk_bytes or _UNLIMITED) // 4)
        self._queue_limits = settings.limits.session_messages, settings.limits.session_bytes or default_bytes
        choices = {listener.queue_qos0 for listener in settings.mqtt} or {True}
        self._queue_qos0 = choices.pop() if len(choices) == 1 else None

    def access(self, user: str, client_id: str) -> Access | None:
        """Return a client's rights, or None if the config does not let it in."""
        if user == BRIDGE_USER:
            bridge = self.bridges.get(client_id)
            # It may read more than it subscribes to, so that a change of Out drops nothing that is queued.
            return Access(user, bridge.inward, ("#", *bridge.outward)) if bridge else None
        rights = self._rights.on_network(user)
        return self._shared(Access.of(user, rights, client_id)) if rights else None

    def of(self, session: Session) -> Access:
        access = self._of_sessions.get(session)
        if access is None:
            user = session.entry.user
            access = self._of_sessions[session] = self.access(user, session.client_id) or Access(user)
        return access

    def forget(self, session: Session) -> None:
        """The session has ended, or has another user."""
        self._of_sessions.pop(session, None)

    def queue_limits(self, session: Session) -> tuple[int, int]:
        """Return how many messages and bytes the session's queue may hold."""
        if session.entry.user != BRIDGE_USER:
            return self._queue_limits
        bridge = self.bridges.get(session.client_id)
        return _UNLIMITED, (bridge.max_bytes if bridge else None) or _UNLIMITED

    def queues_qos0(self, session: Session) -> bool:
        """Say whether the session gets messages at QoS 0 while its client is away.

        Where the listeners disagree, the one that it last used decides.
        """
        if session.entry.user == BRIDGE_USER:
            return True
        return session.entry.queue_qos0 if self._queue_qos0 is None else self._queue_qos0
