"""Creates, locks and checks the store's folder."""

import fcntl
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from ppmq.protocol.errors import quoted
from ppmq.storage.interface import SALVAGE, StoreUnusable
from ppmq.storage.leveldb import journal
from ppmq.storage.leveldb.database import Database, create_empty
from ppmq.storage.leveldb.file_check import Damage, Leftovers, sync

# Raise this with the engine's format, so that an older program refuses the store unopened.
FORMAT_VERSION = 2
CHECKED_BYTES = 32 << 20  # A start checks this much of tables. Older ones are checked as they are read.


log = logging.getLogger("ppmq")


class Folder:
    """Holds DataPath's lock until it is closed. A store that is refused is not written to."""

    def __init__(self, data_path: Path, read_only: bool = False) -> None:
        self.path = data_path / "ppmq-store"
        self.main = Database(self.path / "leveldb", self.path / "last-write")
        self.records = Database(self.path / "records", self.path / "last-record-write")
        self._version = FORMAT_VERSION
        if not read_only:
            _make_lasting(data_path, 0o700)
        elif not os.path.lexists(self.path):
            raise StoreUnusable(f"there is no store in {data_path}")
        self._locked = ExitStack()
        self.fd = os.open(data_path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            self._lock(self.fd, fcntl.LOCK_EX)
            if not read_only:
                _warn_of_foreign_files(data_path)
            if os.path.lexists(self.path) or not self._create():
                self._lock_files(read_only)
        except BaseException:
            self.close()
            raise

    def damaged(self, cause: object) -> StoreUnusable:
        return StoreUnusable(
            f"the store in {self.path} is damaged: {cause}. It was left as it is. "
            f"{SALVAGE}, or restore a backup"
        )

    def databases(self) -> list[Database]:
        return [self.main, self.records] if self.records.was_created() else [self.main]

    def inspect(self, thorough: bool = False) -> list[Leftovers]:
        """Refuse a store that is damaged or too new."""
        try:
            if (version := self.read_format()) > FORMAT_VERSION:
                raise StoreUnusable(
                    f"the store in {self.path} has format {version}, and this ppmq reads up to "
                    f"{FORMAT_VERSION}. It was left as it is. Run a newer ppmq"
                )
            journal.check(self.path)
            databases = self.databases()
            return [each.inspect(None if thorough else CHECKED_BYTES // len(databases)) for each in databases]
        except Damage as damage:
            raise self.damaged(damage) from None

    def read_format(self) -> int:
        try:
            self._version = int((self.path / "format").read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise Damage("its file `format` is missing") from None
        except ValueError:
            raise Damage("its file `format` is corrupt") from None
        return self._version

    def check(self) -> None:
        """Inspect the store, and clear its leftovers."""
        for leftovers in self.inspect():
            for path, whole_bytes in leftovers.torn.items():
                os.truncate(path, whole_bytes)
            for path in leftovers.unused:  # LevelDB would delete these only after it has found room to open.
                path.unlink()

    def has_current_format(self) -> bool:
        return self._version == FORMAT_VERSION

    def mark_format(self) -> None:
        """Raise the version in the file `format`. It is written in place, which a full disk allows."""
        if self._version < FORMAT_VERSION:
            with open(self.path / "format", "r+b", buffering=0) as file:
                file.write(b"%d\n" % FORMAT_VERSION)
                try:
                    os.fsync(file.fileno())
                except OSError:  # The next opening must not take the cache's word for it.
                    os.pwrite(file.fileno(), b"%d\n" % self._version, 0)
                    raise
            self._version = FORMAT_VERSION

    def close(self) -> None:
        self._locked.close()
        os.close(self.fd)

    def _lock(self, fd: int, mode: int, lock: Callable[[int, int], object] = fcntl.flock) -> None:
        try:
            lock(fd, mode | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise StoreUnusable(
                f"{self.path.parent} is in use by another ppmq daemon. Stop it, or choose another DataPath"
            ) from None

    def _lock_files(self, read_only: bool) -> None:
        """Take the locks that other hosts see. On NFS, that of a folder holds only on this one."""
        with suppress(FileNotFoundError, NotADirectoryError):  # `inspect` refuses a store without this file.
            file = self._locked.enter_context((self.path / "format").open("rb" if read_only else "r+b"))
            self._lock(file.fileno(), fcntl.LOCK_SH if read_only else fcntl.LOCK_EX)
        # A daemon that knows only format 1 holds no lock on a file but LevelDB's, so that one is tried too.
        with suppress(FileNotFoundError, NotADirectoryError), (self.main.path / "LOCK").open("rb") as probe:
            self._lock(probe.fileno(), fcntl.LOCK_SH, fcntl.lockf)

    def _create(self) -> bool:
        """Create an empty store and keep it locked, or return False if another host has just made one.

        It gets its name only once it is whole, so whatever it lacks later has been lost.
        """
        draft = self.path.with_suffix(".new")
        draft.mkdir(0o700, exist_ok=True)
        file = self._locked.enter_context((draft / "format").open("ab", buffering=0))
        self._lock(file.fileno(), fcntl.LOCK_EX)
        if os.path.lexists(self.path):
            self._locked.close()
            shutil.rmtree(draft, ignore_errors=True)
            return False
        file.truncate(0)
        file.write(b"%d\n" % FORMAT_VERSION)
        create_empty(draft / self.main.path.name)
        for path in (draft / "format", draft):
            sync(path)
        draft.rename(self.path)
        os.fsync(self.fd)
        return True


def _make_lasting(folder: Path, mode: int) -> None:
    if not folder.is_dir():
        _make_lasting(folder.parent, 0o755)
        folder.mkdir(mode, exist_ok=True)
        sync(folder.parent)


def _warn_of_foreign_files(data_path: Path) -> None:
    names = sorted(
        path.name
        for path in data_path.iterdir()
        if not path.name.startswith(("ppmq-", ".", "lost+found")) and path.suffix not in (".sock", ".lock")
    )
    if names:
        shown = ", ".join(map(quoted, names[:5])) + (", ..." if names[5:] else "")
        log.warning(
            "%s holds files that are not ours (%s). They are left untouched and are not read: "
            "if they are ppMQ's, the messages in them will not be delivered",
            data_path,
            shown,
        )
