"""Copies of the lookup tables in the checkpoint, so that a batch and its replay see the same rows.

Spark itself keeps the length that a static file had at the start, and so would read a longer one in part.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pyarrow as pa
from pyspark.sql import types
from pyspark.sql.datasource import DataSourceReader, InputPartition

from ppmq.protocol.errors import Error
from ppmq.spark.checkpoint import Checkpoint, replace_durably
from ppmq.spark.lookups.tables import Lookup

_READS = 5  # A file that is written in place may change while it is read.
_BATCH_ROWS = 65_536


@dataclass(frozen=True)
class SnapshotReader(DataSourceReader):
    """Gives a batch the snapshot that its offset names."""

    checkpoint: Checkpoint
    lookup: Lookup
    columns: types.StructType

    def take(self) -> str:
        """Copy the table unless that version has been copied, and return the snapshot's name."""
        for _ in range(_READS):
            version = self.lookup.version()
            rules = self.lookup.rules
            path = self._path(
                self._prefix() + _hash(f"{version} {rules.zone} {sorted(rules.nulls)} {rules.formats}")
            )
            if path.exists():
                return path.name
            table = self.lookup.read(self.columns)
            if self.lookup.version() == version:
                _save(table, path)
                return path.name
        raise Error(f"Tables.{self.lookup.name}: it keeps changing; write a new file, and rename that")

    def take_first(self) -> int:
        """Copy the table for a batch that was planned before it had these columns. Return its bytes."""
        table = self.lookup.read(self.columns)
        _save(table, self._path(self.first_name()))
        return int(table.nbytes)

    def first_name(self) -> str:
        return f"{self._prefix()}first"

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        # Spark writes a batch's offset before it runs the batch, so the newest one is ours.
        (offset,) = self.checkpoint.source_ends(self.checkpoint.last_batch("offsets") or 0)
        name = msgspec.json.decode(offset).get("tables", {}).get(self.lookup.name, "")
        with self._path(name if name.startswith(self._prefix()) else self.first_name()).open("rb") as file:
            yield from pa.ipc.open_stream(file)

    def _prefix(self) -> str:
        return f"{self.lookup.name}-{_hash(self.columns.json())}-"

    def _path(self, name: str) -> Path:
        return self.checkpoint.folder / "tables" / name


@dataclass(frozen=True)
class Snapshots:
    checkpoint: Checkpoint
    readers: Sequence[SnapshotReader]

    def refresh(self, keep: Mapping[str, str]) -> dict[str, str]:
        """Return the snapshots for a new batch, and delete those that no batch can need again."""
        current = {reader.lookup.name: reader.take() for reader in self.readers}
        needed = {*current.values(), *keep.values(), *(reader.first_name() for reader in self.readers)}
        for path in self.checkpoint.folder.glob("tables/*"):
            if path.name not in needed:
                path.unlink()
        return current


def _save(table: pa.Table, path: Path) -> None:
    content = pa.BufferOutputStream()
    with pa.ipc.new_stream(content, table.schema) as writer:
        writer.write_table(table, _BATCH_ROWS)
    path.parent.mkdir(exist_ok=True)
    replace_durably(path, content.getvalue())


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
