"""Reads all that is sound from the files of a damaged store, without LevelDB and without changing them.

Every write has a sequence number, so the newest version of a key can be found without the manifest.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from msgspec import DecodeError, msgpack

from ppmq.storage.leveldb import damaged_log, damaged_table, file_check, journal
from ppmq.storage.leveldb.file_check import FULL, LAST, Damage, file_numbers, log_name, table_name
from ppmq.storage.leveldb.folder import Folder
from ppmq.storage.leveldb.journaled_store import GENERATION_KEY, decode_batch
from ppmq.storage.recovered import Place, RecoveredPairs

_COPIED_BYTES = 256  # A longer value of a table is read again when it is needed.
_SECTOR_BYTES = 4096
_JOURNAL_VERSION = 1 << 60  # The journal's writes are later than any of LevelDB's.


@contextmanager
def recover(data_path: Path, advance: Callable[[int], None]) -> Iterator[RecoveredPairs]:
    """No daemon can start on the store meanwhile."""
    with closing(Folder(data_path, read_only=True)) as folder, closing(RecoveredPairs()) as pairs:
        _Recovery(folder, pairs, advance).run()
        yield pairs


class _Recovery:
    def __init__(self, folder: Folder, pairs: RecoveredPairs, advance: Callable[[int], None]) -> None:
        self._folder, self._pairs, self._advance = folder, pairs, advance
        self._sequence = 0  # This is the highest number so far.

    def run(self) -> None:
        folder, pairs = self._folder, self._pairs
        last_log, last_log_bytes = 0, 0
        with self._noting():
            folder.read_format()
        with self._noting():
            last_log, last_log_bytes = folder.last_write()
        tables, logs = self._files(last_log if last_log_bytes else 0)
        for number in tables:
            self._read_table(folder.leveldb / table_name(number))
        for number in logs:
            confirmed_bytes = last_log_bytes if number == last_log else None if number < logs[-1] else 0
            self._read_log(folder.leveldb / log_name(number), confirmed_bytes)
        self._read_journal(is_leveldb_sound=not pairs.damage)

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except (Damage, OSError) as damage:
            self._pairs.damage.append(str(damage))

    def _files(self, last_log: int) -> tuple[list[int], list[int]]:
        """Return the tables and logs that the manifest needs, or if that is in doubt, all there are."""
        folder, tables, logs = self._folder.leveldb, list[int](), list[int]()
        with self._noting():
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
                    pairs.unverified.add([(key, table[place.start : place.stop])] if place else [])
                    continue
                self._sequence = max(self._sequence, sequence)
                if place is None or len(place) <= _COPIED_BYTES:
                    pairs.add(key, sequence, None if place is None else table[place.start : place.stop])
                else:
                    pairs.add(key, sequence, Place(path, place.start, len(place)))
        if not is_sound:
            pairs.damage.append(f"{path.name} is corrupt or cut short")

    def _read_log(self, path: Path, confirmed_bytes: int | None) -> None:
        """With None, all of the log was confirmed. A batch that is torn after that point never was."""
        log, pairs = self._read(path), self._pairs
        fragments = list(damaged_log.fragments(log))
        confirmed_bytes = len(log) if confirmed_bytes is None else confirmed_bytes
        whole_bytes = max((each.end for each in fragments if each.kind in (FULL, LAST)), default=0)
        if whole_bytes >= confirmed_bytes:
            fragments = [each for each in fragments if each.end <= whole_bytes]
        if whole_bytes < confirmed_bytes or any(each.kind is None for each in fragments):
            pairs.damage.append(f"{path.name} is corrupt or cut short")
        for key, sequence, value, is_sound in damaged_log.writes(fragments):
            if is_sound:
                self._sequence = max(self._sequence + 1, sequence or 0)
                pairs.add(key, sequence or self._sequence, value)
            elif value:
                pairs.unverified.add([(key, value)])

    def _read_journal(self, is_leveldb_sound: bool) -> None:
        pairs, path, generation = self._pairs, self._folder.path / journal.NAME, None
        with self._noting():
            journal.check(self._folder.path)
        if not path.exists():
            return
        data, ends = self._read(path), journal.confirmed_ends(self._folder.path)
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
                    self._pairs.unverified.add([(key, value)])
