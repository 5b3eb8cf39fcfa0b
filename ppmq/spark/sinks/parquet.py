"""A Parquet folder that holds each row once for any reader, not only for Spark.

A batch is staged beside the checkpoint. One atomic write then decides it, and its files move into the
folder. After a crash a decided batch finishes moving, and any other is discarded.
"""

import errno
import os
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

import pyarrow.parquet
from msgspec import Struct, json
from pyspark.sql import DataFrame, types
from pyspark.sql.pandas.types import from_arrow_schema

from ppmq.protocol.errors import Error
from ppmq.spark.checkpoint import Checkpoint, replace_durably, sync_path, sync_tree
from ppmq.spark.sinks.layout import Layout
from ppmq.spark.sinks.sink import Sink, set_back_error
from ppmq.spark.sinks.staging import Staging

_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"


class _Decision(Struct):
    query: str
    batch: int
    digest: str
    attempt: str  # This is the folder under staging/ that has its files.


class ParquetSink(Sink):
    def __init__(self, folder: Path, partition_by: Sequence[str], checkpoint: Checkpoint) -> None:
        self._folder = folder
        self._partition_by = partition_by
        self._checkpoint = checkpoint
        self._staging = Staging(checkpoint)
        self._decision_file = checkpoint.folder / "parquet.json"

    def recover(self) -> int:
        self._folder.mkdir(parents=True, exist_ok=True)
        sync_path(self._folder.parent)
        return self._publish()

    def write(self, rows: DataFrame, batch: int) -> int:
        attempt = _Decision(
            self._checkpoint.query_id(), batch, self._checkpoint.digest(batch), uuid.uuid4().hex
        )
        self._staging.write(rows, attempt.attempt, self._partition_by)
        last = self._last_decision()
        if last is None or not self.is_decided(batch):
            sync_tree(self._staging.folder)
            self._checkpoint.sync()
            replace_durably(self._decision_file, json.encode(attempt))
        elif (last.batch, last.digest) != (batch, attempt.digest):
            raise set_back_error(self._checkpoint, batch, self._folder, last.batch)
        else:
            self._checkpoint.sync()  # The replay wrote its state files anew.
        return self._publish()

    def is_decided(self, batch: int) -> bool:
        last = self._last_decision()
        return last is not None and last.query == self._checkpoint.query_id() and last.batch >= batch

    def _last_decision(self) -> _Decision | None:
        if not self._decision_file.exists():
            return None
        return json.decode(self._decision_file.read_bytes(), type=_Decision)

    def _publish(self) -> int:
        published = 0
        if decision := self._last_decision():
            sync_path(self._checkpoint.folder)  # The run that decided may have been killed before its sync.
            staged = self._staging.folder / decision.attempt
            for file, rows in self._staging.files(decision.attempt):
                self._move(file, file.relative_to(staged).with_name(f"{decision.batch:010}-{file.name}"))
                published += rows
        self._staging.clear()
        return published

    def _move(self, file: Path, relative: Path) -> None:
        """This is safe to repeat, as the staged file goes only once the other is on disk."""
        target = self._folder / relative
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            file.replace(target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            draft = target.with_name(f".{target.stem}.new")  # Readers pass over such a name.
            shutil.copyfile(file, draft)
            sync_path(draft)
            os.replace(draft, target)
        for parent in relative.parents:
            sync_path(self._folder / parent)


def parquet_layout(folder: Path) -> Layout | None:
    """Return the layout of the folder's newest file, or None if it has none."""
    if (folder / "_delta_log").exists():
        raise Error(f"{folder} is a Delta table, whose readers would not see plain Parquet files")
    files = (
        file for file in folder.rglob("*.parquet") if _is_data(file.relative_to(folder)) and file.is_file()
    )
    if (newest := max(files, key=lambda file: file.stat().st_mtime_ns, default=None)) is None:
        return None
    try:
        footer = pyarrow.parquet.read_metadata(newest)
    except pyarrow.ArrowInvalid:
        raise Error(f"{newest} is not a Parquet file") from None
    if stored := (footer.metadata or {}).get(_SPARK_SCHEMA):
        columns = types.StructType.fromJson(json.decode(stored))
    else:
        columns = from_arrow_schema(footer.schema.to_arrow_schema())
    return Layout(
        columns, [unquote(part.partition("=")[0]) for part in newest.relative_to(folder).parts[:-1]]
    )


def _is_data(relative: Path) -> bool:
    *folders, _ = relative.parts
    return all("=" in name for name in folders) and not any(name[0] in "_." for name in relative.parts)
