"""Reads all that is sound from the files of a damaged store, without LevelDB and without changing them.

Every write has a sequence number, so the newest version of a key can be found without the manifest.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from msgspec import DecodeError, msgpack

from ppmq.storage.chunks import END
from ppmq.storage.leveldb import damaged_log, damaged_table, file_check, journal
from ppmq.storage.leveldb.database import Database
from ppmq.storage.leveldb.file_check import FULL, LAST, Damage, file_numbers, log_name, table_name
from ppmq.storage.leveldb.folder import Folder
from ppmq.storage.leveldb.journaled_store import GENERATION_KEY, decode_batch
from ppmq.storage.leveldb.large_records import POINTER_BYTES, STATE_KEY, RecordsState, is_pointer
from ppmq.storage.recovered import Place, RecoveredPairs
from ppmq.storage.scratch import Scratch

_COPIED_BYTES = 256  # A longer value of a table is read again when it is needed.
_SECTOR_BYTES = 4096
_JOURNAL_VERSION = 1 << 60  # The journal's writes are later than any of LevelDB's.
_RECORD_VERSION = _JOURNAL_VERSION - 1  # A large record may be newer than any key of the main database.


@contextmanager
def recover(data_path: Path, advance: Callable[[int], None]) -> Iterator[RecoveredPairs]:
    """No daemon can start on the store meanwhile."""
    with closing(Folder(data_path, read_only=True)) as folder, closing(RecoveredPairs()) as pairs:
        recovery = _Recovery(pairs, advance)
        with recovery.noting():
            folder.read_format()
        recovery.read_database(folder.main)
        with closing(RecoveredPairs()) as records:
            if folder.records.was_created() or pairs.get(STATE_KEY):
                _Recovery(records, advance).read_database(folder.records)
                _follow_pointers(pairs, records)
        recovery.read_journal(folder.path, is_leveldb_sound=not pairs.damage)
        yield pairs


def _follow_pointers(pairs: RecoveredPairs, records: RecoveredPairs) -> None:
    """Put the large records in the place of their pointers, and drop the pointers whose records are gone."""
    is_main_damaged, garbage = bool(pairs.damage), set[bytes]()
    with suppress(DecodeError):
        garbage = set(msgpack.decode(pairs.get(STATE_KEY) or b"", type=RecordsState).garbage)
    with closing(Scratch()) as pointers:
        pointers.add((k, v) for k, v in pairs.stored() if isinstance(v, bytes) and is_pointer(k, v))
        for key, _ in pointers.items(b"", END):
            pairs.forget(key)
        for stored_key, record in records.stored():  # The newest copy of a key comes first.
            number, key = stored_key[:POINTER_BYTES], stored_key[POINTER_BYTES:]
            # A copy after the one that is pointed to is that of an interrupted write, unless a later pointer
            # may have been lost.
            is_wanted = stored_key not in garbage if is_main_damaged else number <= (pointers.get(key) or b"")
            if is_wanted and pairs.version(key) is None:
                pairs.add(key, _RECORD_VERSION, record)
        for key, pointer in pointers.items(b"", END):
            if pairs.version(key) is None and records.version(pointer + key) is not None:
                pairs.add(key, _RECORD_VERSION, None)  # It was deleted, and the pointer's deletion is lost.
    pairs.damage += records.damage
    pairs.unverified.add((key[POINTER_BYTES:], value) for key, value in records.unverified.items(b"", END))


class _Recovery:
    """Reads one LevelDB's files, and perhaps the journal's."""

    def __init__(self, pairs: RecoveredPairs, advance: Callable[[int], None]) -> None:
        self._pairs, self._advance = pairs, advance
        self._sequence = 0  # This is the highest number so far.

    def read_database(self, database: Database) -> None:
        last_log, last_log_bytes, folder = 0, 0, database.path
        with self.noting():
            last_log, last_log_bytes = database.last_write()
        tables, logs = self._files(folder, last_log if last_log_bytes else 0)
        for number in tables:
            self._read_table(folder / table_name(number))
        for number in logs:
            confirmed_bytes = last_log_bytes if number == last_log else None if number < logs[-1] else 0
            self._read_log(folder / log_name(number), confirmed_bytes)

    @contextmanager
    def noting(self, within: str = "") -> Iterator[None]:
        try:
            yield
        except Damage as damage:
            self._pairs.damage.append(f"{within}{damage}")
        except OSError as error:
            self._pairs.damage.append(str(error))

    def _files(self, folder: Path, last_log: int) -> tuple[list[int], list[int]]:
        """Return the tables and logs that the manifest needs, or if that is in doubt, all there are."""
        tables, logs = list[int](), list[int]()
        with self.noting(f"{folder.name}/"):
            tables, logs = file_numbers(folder, ".ldb"), file_numbers(folder, ".log")
            manifest = file_check.read_manifest(folder)
            needed = [*map(table_name, manifest.tables), *map(log_name, {manifest.first_log, last_log})]
            if last_log < manifest.first_log:
                needed.remove(log_name(last_log))
            if missing := [name for name in needed if not (folder / name).exists()]:
                raise Damage(f"{', '.join(missing)} is missing, or {manifest.path.name} has lost its end")
            return sorted(manifest.tables), [number for number in logs if number >= manifest.first_log]
        return tables, logs

    def _read(self, path: Path) -> bytes:
        """Read a file, with zeros in place of the sectors that the disk cannot give."""
        with open(path, "rb", buffering=0) as file:
            size_bytes = os.fstat(file.fileno()).st_size
            self._advance(size_bytes)
            with suppress(OSError):
                return file.readall()
            data = bytearray(size_bytes)
            for start in range(0, size_bytes, _SECTOR_BYTES):
                with suppress(OSError):
                    sector = os.pread(file.fileno(), _SECTOR_BYTES, start)
                    data[start : start + len(sector)] = sector
            return bytes(data)

    def _read_table(self, path: Path) -> None:
        table, pairs = self._read(path), self._pairs
        is_sound = file_check.is_sound_table(table)
        for block in damaged_table.blocks(table):
            is_sound &= block.is_sound
            for key, sequence, place in block.entries:
                if not block.is_sound:
                    if place:
                        self._add_unverified(key, table[place.start : place.stop])
                    continue
                self._sequence = max(self._sequence, sequence)
                if place is None or len(place) <= _COPIED_BYTES:
                    pairs.add(key, sequence, None if place is None else table[place.start : place.stop])
                else:
                    pairs.add(key, sequence, Place(path, place.start, len(place)))
        if not is_sound:
            self._note_corrupt(path)

    def _note_corrupt(self, path: Path) -> None:
        self._pairs.damage.append(f"{path.parent.name}/{path.name} is corrupt or cut short")

    def _read_log(self, path: Path, confirmed_bytes: int | None) -> None:
        """With None, all of the log was confirmed. A batch that is torn after that point never was."""
        log, pairs = self._read(path), self._pairs
        fragments = list(damaged_log.fragments(log))
        confirmed_bytes = len(log) if confirmed_bytes is None else confirmed_bytes
        whole_bytes = max((each.end for each in fragments if each.kind in (FULL, LAST)), default=0)
        if whole_bytes >= confirmed_bytes:
            fragments = [each for each in fragments if each.end <= whole_bytes]
        if whole_bytes < confirmed_bytes or any(each.kind is None for each in fragments):
            self._note_corrupt(path)
        for key, sequence, value, is_sound in damaged_log.writes(fragments):
            if is_sound:
                self._sequence = max(self._sequence + 1, sequence or 0)
                pairs.add(key, sequence or self._sequence, value)
            elif value:
                self._add_unverified(key, value)

    def _add_unverified(self, key: bytes, value: bytes) -> None:
        if not is_pointer(key, value):
            self._pairs.unverified.add([(key, value)])

    def read_journal(self, folder: Path, is_leveldb_sound: bool) -> None:
        pairs, path, generation = self._pairs, folder / journal.NAME, None
        with self.noting():
            journal.check(folder)
        if not path.exists():
            return
        data, ends = self._read(path), journal.confirmed_ends(folder)
        with suppress(DecodeError):
            generation = msgpack.decode(pairs.get(GENERATION_KEY) or b"", type=journal.Generation)
        current = list(journal.remains(data, generation, ends)) if generation else []
        for index, (batch, is_sound) in enumerate(current):
            self._add_batch(batch, is_sound, _JOURNAL_VERSION + index)
        if not (all(is_sound for _, is_sound in current) or any(journal.NAME in s for s in pairs.damage)):
            pairs.damage.append(f"{journal.NAME} is corrupt")
        if not is_leveldb_sound:
            # LevelDB may have lost the generation's key. Whether the other entries are older or newer
            # than what LevelDB has is then unknown, so they only add the keys that it lacks.
            for start in ends:
                other = list(journal.remains(data, journal.generation_at(data, start), ends))
                for index, (batch, is_sound) in enumerate(other, -len(other)):
                    self._add_batch(batch, is_sound, index)
            for batch in journal.sound_batches(data):
                pairs.outdated.add((key, value) for key, value in decode_batch(batch).items() if value)

    def _add_batch(self, batch: bytes, is_sound: bool, version: int) -> None:
        with suppress(DecodeError):
            for key, value in decode_batch(batch).items():
                if is_sound:
                    self._pairs.add(key, version, value)
                elif value:
                    self._add_unverified(key, value)
