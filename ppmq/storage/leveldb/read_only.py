"""Reads a LevelDB store without changing a byte of it, although opening LevelDB rewrites its files."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ppmq.storage.interface import Reader, StoreUnusable
from ppmq.storage.leveldb import journal
from ppmq.storage.leveldb.folder import Folder
from ppmq.storage.leveldb.journaled_store import JournaledStore
from ppmq.storage.leveldb.store import LevelStore


@contextmanager
def open_read_only(data_path: Path) -> Iterator[Reader]:
    """Check every file, and then open a temporary copy.

    Tables are only linked, since LevelDB never changes one.
    """
    with ExitStack() as held:
        try:
            folder = held.enter_context(closing(Folder(data_path, read_only=True)))
            unused = {path for leftovers in folder.inspect(thorough=True) for path in leftovers.unused}
            temporary = Path(held.enter_context(TemporaryDirectory(prefix="ppmq-")))
            copy = temporary / folder.path.name
            for database in folder.databases():
                _copy_database(database.path, copy / database.path.name, unused)
            for path in (folder.path / "format", *folder.path.glob(journal.NAME)):
                shutil.copyfile(path, copy / path.name)
        except OSError as fault:
            raise StoreUnusable(f"cannot read the store in {data_path}: {fault}") from fault
        # With this limit the copy counts as full, and so it allocates no reserve.
        level = LevelStore(temporary, max_bytes=0)
        yield held.enter_context(closing(JournaledStore(level)))


def _copy_database(folder: Path, copy: Path, unused: set[Path]) -> None:
    copy.mkdir(parents=True)
    for path in set(folder.iterdir()) - unused:
        if path.suffix == ".ldb":
            (copy / path.name).symlink_to(path.absolute())
        elif path.suffix == ".log" or path.name.startswith(("CURRENT", "MANIFEST")):
            shutil.copyfile(path, copy / path.name)
