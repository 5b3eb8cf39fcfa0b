"""Opens the store that the config names. A back end and its driver are imported only here, when needed."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ppmq.config.errors import ConfigError
from ppmq.config.extras import how_to_install
from ppmq.config.settings import IN_MEMORY, Settings
from ppmq.storage.chunks import walk
from ppmq.storage.interface import Reader, Store

if TYPE_CHECKING:
    from ppmq.config.store_url import StoreUrl
    from ppmq.storage.recovered import RecoveredPairs
    from ppmq.storage.remote.database import Database

_LEASE_SHARE = 0.9


def open_store(settings: Settings, take_over: bool = False, confirmed: int = 0) -> Store:
    """Open the store for writing. A remote one that another daemon has open needs `take_over`.

    `confirmed` is how many commits it is known to have confirmed to other daemons.
    """
    data_path = None if settings.data_path == IN_MEMORY else Path(settings.data_path)
    if settings.store:
        from ppmq.storage.remote.store import RemoteStore

        return RemoteStore(database_of(settings), data_path, settings.max_disk_bytes, take_over, confirmed)
    if data_path is None:
        from ppmq.storage.memory import MemoryStore

        return MemoryStore(settings.max_disk_bytes)
    from ppmq.storage.leveldb.journaled_store import JournaledStore
    from ppmq.storage.leveldb.store import LevelStore

    return JournaledStore(LevelStore(data_path, settings.max_disk_bytes, settings.min_free_bytes))


@contextmanager
def read_store(settings: Settings) -> Iterator[Reader]:
    """Open a durable store that is not in use, without changing it. No daemon can start on it meanwhile."""
    require_lasting(settings)
    if settings.store:
        from ppmq.storage.remote.store import RemoteReader

        with closing(RemoteReader(database_of(settings))) as reader, reader.undisturbed():
            yield reader
    else:
        from ppmq.storage.leveldb.read_only import open_read_only

        with open_read_only(Path(settings.data_path)) as copy:
            yield copy


@contextmanager
def recover_store(settings: Settings, advance: Callable[[int], None]) -> Iterator["RecoveredPairs"]:
    """Read what can be read of a store that is not in use, without changing it."""
    from ppmq.storage.leveldb.recovery import recover
    from ppmq.storage.recovered import RecoveredPairs

    require_lasting(settings)
    if not settings.store:
        with recover(Path(settings.data_path), advance) as pairs:
            yield pairs
        return
    with closing(RecoveredPairs()) as pairs:
        with read_store(settings) as reader:
            for key, value in walk(reader):
                pairs.add(key, 0, value)
                advance(len(key) + len(value))
        yield pairs


def require_lasting(settings: Settings) -> None:
    if settings.data_path == IN_MEMORY and not settings.store:
        raise ConfigError("with `DataPath: mem` there is no store but in a running daemon's memory")


def data_location(settings: Settings) -> str:
    """Say where the data is, without any password, for a log."""
    return str(_url(settings.store)) if settings.store else settings.data_path


def _url(text: str) -> "StoreUrl":
    from ppmq.config.store_url import resolve

    try:
        return resolve(text)
    except ValueError as error:
        raise ConfigError(f"Store: {error}") from None


def database_of(settings: Settings) -> "Database":
    """Return the configured database, not yet connected. A bad URL or a missing driver raises ConfigError."""
    url = _url(settings.store or "")
    if settings.cluster:  # A silent server must not hold the leader up for longer than a dead one would.
        url = replace(url, timeout_s=min(url.timeout_s, _LEASE_SHARE * settings.cluster.lease_s))
    try:
        back_end = import_module(f"ppmq.storage.remote.{url.kind}")
    except ImportError as error:
        raise ConfigError(f"Store: {error}; {how_to_install(url.kind)}") from None
    database: Database = back_end.Database(url)
    return database
