"""Checks LevelDB's files without changing them, before LevelDB may touch them.

Opening rewrites a store. It also takes a lost or shortened log or manifest for an interrupted write, and
then deletes the tables that it no longer knows. The formats are those of LevelDB's doc/log_format.md,
doc/table_format.md and db/version_edit.cc.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from struct import Struct
from typing import NamedTuple

from google_crc32c import value as crc32c

BLOCK_BYTES = 32768
HEADER = Struct("<IHB")
FULL, FIRST, MIDDLE, LAST = 1, 2, 3, 4
FOOTER_BYTES = 48
_TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_LOG_NUMBER, _DELETED_TABLE, _NEW_TABLE = 2, 6, 7
# Each tag of a manifest's edit is followed by these fields, where n is a number and s a string.
_EDIT_FIELDS = {1: "s", 2: "n", 3: "n", 4: "n", 5: "ns", 6: "nn", 7: "nnnss", 9: "n"}


class Damage(Exception):
    """The message names a file, and says what is wrong with it."""


class Leftovers(NamedTuple):
    """Lists what a crash or a full disk has left in a store that is not damaged."""

    # These files end in a write that was never confirmed. Each has its length without that write.
    torn: dict[Path, int]
    unused: list[Path]  # These are the tables of an unfinished compaction.


class Manifest(NamedTuple):
    path: Path
    whole_bytes: int
    first_log: int
    tables: dict[int, int]  # This has the size of each table, by its number.
    # The last edit dropped these tables. It may be only in the cache, after a kill or a sync that failed.
    just_dropped: set[int]


def table_name(number: int) -> str:
    return f"{number:06}.ldb"


def log_name(number: int) -> str:
    return f"{number:06}.log"


def file_numbers(folder: Path, suffix: str) -> list[int]:
    stems = (name.removesuffix(suffix) for name in os.listdir(folder) if name.endswith(suffix))
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def read_manifest(folder: Path) -> Manifest:
    current = re.fullmatch(rb"(MANIFEST-\d+)\n", _read(folder / "CURRENT"))
    if not current:
        raise Damage("CURRENT does not name a manifest")
    manifest = folder / current[1].decode()
    edits, manifest_bytes = _records(manifest)
    first_log, tables, just_dropped = _replay(edits)
    if not first_log:
        raise Damage(f"{manifest.name} is cut short or corrupt")
    return Manifest(manifest, manifest_bytes, first_log, tables, just_dropped)


def inspect(folder: Path, last_log: int, last_log_bytes: int, checked_bytes: int | None) -> Leftovers:
    """Raise Damage unless all is there, up to that point in that log.

    The newest `checked_bytes` of tables are read, or with None all of them.
    """
    manifest, manifest_bytes, first_log, tables, just_dropped = read_manifest(folder)
    if not (folder / log_name(first_log)).exists():
        raise Damage(f"{log_name(first_log)} is missing, or {manifest.name} has lost its end")
    _check_tables(folder, tables, manifest, sum(tables.values()) if checked_bytes is None else checked_bytes)

    logs = {number for number in file_numbers(folder, ".log") if number >= first_log}
    if last_log >= first_log and last_log_bytes:
        logs.add(last_log)
    whole_bytes = {manifest: manifest_bytes}
    for number in logs:
        log = folder / log_name(number)
        whole_bytes[log] = _records(log)[1]
        if number <= last_log:
            confirmed_bytes = last_log_bytes if number == last_log else log.stat().st_size
            if whole_bytes[log] < confirmed_bytes:
                raise Damage(f"{log.name} is whole for only {whole_bytes[log]} of {confirmed_bytes} bytes")
    unused = set(file_numbers(folder, ".ldb")) - tables.keys() - just_dropped
    return Leftovers(
        torn={path: length for path, length in whole_bytes.items() if length < path.stat().st_size},
        unused=[folder / table_name(number) for number in unused],
    )


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise Damage(f"{path.name} is missing") from None


def checksum_of(data: bytes) -> int:
    crc: int = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _records(path: Path) -> tuple[list[bytes], int]:
    """Return the whole records of a log or manifest, and where they end. Only the last may be torn."""
    data = _read(path)
    records: list[bytes] = []
    fragments: list[bytes] = []
    at = whole_bytes = 0
    torn = False
    while at + HEADER.size <= len(data):
        block_end = at - at % BLOCK_BYTES + BLOCK_BYTES
        if at + HEADER.size > block_end:
            at = block_end
            continue
        checksum, length, kind = HEADER.unpack_from(data, at)
        end = min(at + HEADER.size + length, block_end)
        checked = data[at + HEADER.size - 1 : end]
        if checksum_of(checked) != checksum:
            torn = True
        elif kind in (FULL, FIRST) and (torn or fragments):
            raise Damage(f"{path.name} is corrupt after byte {whole_bytes}")
        elif not torn:
            fragments.append(checked[1:])
            if kind in (FULL, LAST):
                records.append(b"".join(fragments))
                fragments.clear()
                whole_bytes = end
        at = end
    return records, whole_bytes


def varint(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while data[at] & 0x80:
        if shift > 63:
            raise IndexError("the number does not end")
        number |= (data[at] & 0x7F) << shift
        shift += 7
        at += 1
    return number | data[at] << shift, at + 1


def _replay(edits: list[bytes]) -> tuple[int, dict[int, int], set[int]]:
    """Return the oldest log that a manifest needs, its tables' sizes, and what its last edit dropped."""
    first_log = 0
    tables: dict[int, int] = {}
    dropped: set[int] = set()
    for edit in edits:
        at, dropped = 0, set()
        while at < len(edit):
            tag, at = varint(edit, at)
            numbers = []
            for field in _EDIT_FIELDS[tag]:
                number, at = varint(edit, at)
                numbers.append(number)
                if field == "s":
                    at += number
            if tag == _LOG_NUMBER:
                first_log = numbers[0]
            elif tag == _DELETED_TABLE:
                tables.pop(numbers[1], None)
                dropped.add(numbers[1])
            elif tag == _NEW_TABLE:
                tables[numbers[1]] = numbers[2]
    return first_log, tables, dropped


def _check_tables(folder: Path, tables: dict[int, int], manifest: Path, budget_bytes: int) -> None:
    for number, size in sorted(tables.items(), reverse=True):
        name = table_name(number)
        try:
            found = os.stat(f"{folder}/{name}").st_size
        except FileNotFoundError:
            raise Damage(f"{name} is missing, or {manifest.name} has lost its end") from None
        if found != size:
            raise Damage(f"{name} has {found} bytes instead of {size}")
        if size <= budget_bytes:
            budget_bytes -= size
            if not is_sound_table(_read(folder / name)):
                raise Damage(f"{name} is corrupt")


def corrupt_table(folder: Path) -> str | None:
    """Return the name of a table that is corrupt. LevelDB may be running, and does not say which it is."""
    with suppress(Damage, OSError):
        for name in map(table_name, read_manifest(folder).tables):
            if not is_sound_table(_read(folder / name)):
                return name
    return None


def is_sound_table(table: bytes) -> bool:
    try:
        _check_blocks(table)
    except (ValueError, IndexError):
        return False
    return True


def _check_blocks(table: bytes) -> None:
    if not table.endswith(_TABLE_MAGIC):
        raise ValueError
    footer = table[-FOOTER_BYTES:]
    at = 0
    for _ in ("the index of filters", "the index of data"):
        index, compressed, at = block_at(table, footer, at)
        if compressed:  # Another LevelDB tool wrote this table. Its blocks are checked as they are read.
            continue
        entries_end = len(index) - 4 - 4 * int.from_bytes(index[-4:], "little")
        entry = 0
        while entry < entries_end:
            _, entry = varint(index, entry)
            key_bytes, entry = varint(index, entry)
            _, entry = varint(index, entry)
            entry = block_at(table, index, entry + key_bytes)[2]


def block_at(table: bytes, handles: bytes, at: int) -> tuple[bytes, bool, int]:
    """Return the block that the handle at `at` names, whether it is compressed, and the handle's end."""
    start, at = varint(handles, at)
    length, at = varint(handles, at)
    end = start + length + 1
    block = table[start:end]
    if checksum_of(block) != int.from_bytes(table[end : end + 4], "little"):
        raise ValueError
    return block[:-1], block[-1] != 0, at


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
