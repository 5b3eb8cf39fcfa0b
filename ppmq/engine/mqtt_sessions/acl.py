"""What each user may do under the current settings. A session has rights also while it is offline."""

from collections.abc import Callable
from functools import lru_cache

from ppmq.config.settings import Settings
from ppmq.engine.core.access import ANONYMOUS, Access

_CACHED_ANSWERS = 2048


class AclCache:
    def __init__(self, settings: Settings) -> None:
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self.users = {user.name: user for user in settings.users}
        self._rights = {user.name: Access.of(user.name, user) for user in settings.users}
        if settings.anonymous:
            self._rights[ANONYMOUS] = Access.of(ANONYMOUS, settings.anonymous)
        self.may_read: Callable[[str, str], bool] = lru_cache(_CACHED_ANSWERS)(
            lambda user, name: self.access(user).may_read(name)
        )
        self.may_publish: Callable[[str, str], bool] = lru_cache(_CACHED_ANSWERS)(
            lambda user, name: self.access(user).may_publish(name)
        )

    def knows(self, user: str) -> bool:
        return user in self._rights

    def access(self, user: str) -> Access:
        return self._rights.get(user) or Access(user)
