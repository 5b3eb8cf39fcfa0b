"""These are the OPTIONS of a backend, and the connection that they describe."""

import dataclasses
import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from django.core.exceptions import ImproperlyConfigured

from ppmq.client.endpoint import StrPath
from ppmq.client.tasks.registry import Tasks
from ppmq.client.tasks.task import check_options
from ppmq.client.times import Duration, seconds
from ppmq.client.worker.application import RetryFunction
from ppmq.protocol.addresses import check_name
from ppmq.protocol.errors import Refused, quoted


@dataclass(frozen=True)
class Options:
    address: StrPath | None = None
    config: StrPath | None = None
    user: str | None = None
    password: str | None = dataclasses.field(default=None, repr=False)
    ca: StrPath | None = None
    cert: StrPath | None = None
    daemon_timeout: Duration | None = 30.0
    prefix: str = ""
    max_attempts: int | None = None
    retry: RetryFunction | None = None
    timeout: Duration | None = None
    result_ttl: Duration | None = None
    imports: Sequence[str] = ()

    @classmethod
    def read(cls, alias: str, given: Mapping[str, Any]) -> Self:
        """Raise ImproperlyConfigured unless all is well. The keys may be in either case."""
        where = f"TASKS[{alias!r}]['OPTIONS']"
        if not isinstance(given, Mapping):
            raise ImproperlyConfigured(f"{where} must be a dict")
        values = {str(key).lower(): value for key, value in given.items()}
        known = [field.name for field in dataclasses.fields(cls)]
        for key in values:
            if key not in known:
                close = difflib.get_close_matches(key, known, 1)
                hint = f"did you mean {quoted(close[0])}?" if close else f"there are {', '.join(known)}"
                raise ImproperlyConfigured(f"{where} has the unknown key {quoted(key)}; {hint}")
        options = cls(**values)
        try:
            options._check()
        except (Refused, TypeError, ValueError) as error:
            raise ImproperlyConfigured(f"{where}: {getattr(error, 'message', error)}") from None
        return options

    @cached_property
    def tasks(self) -> Tasks:
        """All queues share the connection of this `Tasks`, and its name is that of their subscriber."""
        login: dict[str, Any] = {name: getattr(self, name) for name in ("user", "password", "ca", "cert")}
        name = f"{self.prefix}django"
        return Tasks(name, self.address, config=self.config, timeout=self.daemon_timeout, **login)

    def _check(self) -> None:
        if not isinstance(self.prefix, str):
            raise TypeError("prefix must be text")
        if isinstance(self.imports, str) or not all(isinstance(name, str) for name in self.imports):
            raise TypeError("imports must be a list of the names of modules")
        attempts = 1 if self.max_attempts is None else self.max_attempts
        check_options(attempts, self.timeout, self.retry, self.result_ttl)
        if self.daemon_timeout is not None:
            seconds(self.daemon_timeout)
        check_name("topic", f"{self.prefix}django")
        for name in ("address", "config", "user", "password", "ca", "cert"):
            if not isinstance(getattr(self, name), str | os.PathLike | None):
                raise TypeError(f"{name} must be text")
