"""Does the daemon's part of a reload: it reads the config again, and applies what the engine does not."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from ppmq.config.differences import applicable, differences
from ppmq.config.loading import ConfigError, Loaded, load
from ppmq.config.settings import Settings
from ppmq.daemon.auth.authenticator import Authenticator
from ppmq.daemon.engine_loop import EngineLoop
from ppmq.daemon.internal_request import Caller, InternalRequest
from ppmq.daemon.logs import log
from ppmq.engine.commands.request import Reply
from ppmq.engine.core.client import Client
from ppmq.engine.core.host import ConfigReload
from ppmq.protocol.frames import Frame

_POLL_S = 0.02  # A usual file is read within this time, and so takes effect in the turn that asked for it.


class ConfigReader:
    """Reads the config file in a thread, since a large one would hold up every client."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, "ppmq-reload")
        self._latest: Future[Loaded] | None = None

    def begin(self) -> None:
        if self._latest:
            self._latest.cancel()  # Whoever waits for it gets the later reading.
        self._latest = self._thread.submit(self.read)

    def poll(self) -> Loaded | None:
        """Return the latest reading if it is done, or raise its ConfigError."""
        assert self._latest
        return self._latest.result() if wait([self._latest], _POLL_S).done else None

    def read(self) -> Loaded:
        if (path := self._path) is None:
            raise ConfigError("the daemon was started without a config file; restart it with one")
        with suppress(OSError):  # If the file cannot be read, `load` names the cause.
            if not path.stat().st_size:
                # Applying an empty file would orphan every topic and disconnect every user.
                raise ConfigError(f"{path} is empty, as if it were being written; write {{}} to set nothing")
        return load(path)


def prepare(
    loaded: Loaded, running: Settings, authenticator: Authenticator, apply: Callable[[Settings], None]
) -> ConfigReload:
    """Work out what changes, or raise ConfigError. Nothing changes until the engine applies the result."""
    settings = applicable(running, loaded.settings)
    config = authenticator.prepare(settings)
    changes = differences(running, settings) + authenticator.renewals(config)
    restart = differences(settings, loaded.settings)

    def apply_reload() -> list[Client]:
        authenticator.apply(config)
        apply(settings)
        log.info("reloaded %s: %s", loaded.path, "; ".join(changes) or "no change")
        if restart:
            log.warning("left for a restart: %s", "; ".join(restart))
        for warning in loaded.warnings:
            log.warning("%s", warning)
        return [
            client
            for connection in list(authenticator.authenticated)
            if (client := connection.review_rights())
        ]

    return ConfigReload(settings, changes, restart, loaded.warnings, apply_reload)


def on_hangup(engine_loop: EngineLoop) -> None:
    def report(reply: asyncio.Future[Reply]) -> None:
        if refusal := reply.exception():
            log.error("the config was not reloaded: %s", refusal)

    InternalRequest(engine_loop, Frame(command="RELOAD"), Caller("SIGHUP")).reply.add_done_callback(report)
