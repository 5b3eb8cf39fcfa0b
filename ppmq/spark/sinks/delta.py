"""A Delta table, local or on S3. A batch is one commit, which also records the batch's number."""

import json
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import datetime, timedelta, tzinfo
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
from deltalake import CommitProperties, DeltaTable, Transaction, write_deltalake
from deltalake.exceptions import CommitFailedError, TableNotFoundError
from pyspark.sql import DataFrame, types

from ppmq.protocol.errors import Error
from ppmq.spark.checkpoint import Checkpoint
from ppmq.spark.columns import arrow_schema
from ppmq.spark.failures import TableError
from ppmq.spark.sinks.delta_log import LocalLog
from ppmq.spark.sinks.layout import Layout
from ppmq.spark.sinks.sink import Sink, set_back_error
from ppmq.spark.sinks.staging import Staging

# Small files are merged in two steps, so that a row is not rewritten with every few batches.
_TARGET_BYTES = (2 << 20, 128 << 20)
_SMALL_FILES = 10  # A partition is compacted once it has this many files of a tenth of a target, or less.
_MAINTAIN_EVERY_S = 3600
_RETENTION = "delta.deletedFileRetentionDuration"
_RETENTION_HOURS = 24  # A removed file stays this long for running readers, unless the table says otherwise.
_CHECKPOINT_INTERVAL, _USUAL_CHECKPOINT_INTERVAL = "delta.checkpointInterval", 100
_CAUSE_ARROW = re.compile(r"\s*\x1b\[31m↳\x1b\[0m")  # deltalake puts this before each cause of an error.


class DeltaSink(Sink):
    def __init__(
        self, location: str, layout: Layout, checkpoint: Checkpoint, keep_ns: int | None, zone: tzinfo
    ) -> None:
        self._location = location
        self._layout = layout
        self._schema = arrow_schema(layout.columns.toNullable())
        self._checkpoint = checkpoint
        self._keep_ns = keep_ns
        self._zone = zone
        self._staging = Staging(checkpoint)
        self._local_log = None if is_remote(location) else LocalLog(Path(location), checkpoint)
        self._lock = threading.Lock()  # Spark's thread writes, and the pipeline's maintains.
        self._table: DeltaTable | None = None
        self._maintain_at_s = time.monotonic()

    def recover(self) -> int:
        if self._local_log:
            self._local_log.recover()
        self._staging.clear()
        return 0

    def write(self, rows: DataFrame, batch: int) -> int:
        attempt = uuid.uuid4().hex
        self._staging.write(rows, attempt)
        files = dict(self._staging.files(attempt))
        # A second application's version holds the offsets' digest, to tell a replay from other rows.
        application, digest = self._application(), int(self._checkpoint.digest(batch)[:15], 16)
        with self._lock, delta_errors(self._location):
            table = self._latest() or self._create()
            last = table.transaction_version(application)
            if last is not None and last >= batch:
                if (last, table.transaction_version(f"{application}-offsets")) != (batch, digest):
                    raise set_back_error(self._checkpoint, batch, self._location, last)
                files = {}
            self._checkpoint.sync()
            if files:
                marks = [Transaction(application, batch), Transaction(f"{application}-offsets", digest)]
                self._append(table, list(files), CommitProperties(app_transactions=marks))
                self._tidy()
        self._staging.clear()
        return sum(files.values())

    def is_decided(self, batch: int) -> bool:
        with self._lock, delta_errors(self._location):
            table = self._latest()
            last = table.transaction_version(self._application()) if table else None
        return last is not None and last >= batch

    def maintain(self) -> None:
        if time.monotonic() < self._maintain_at_s:
            return
        self._maintain_at_s = time.monotonic() + _MAINTAIN_EVERY_S
        with self._lock, delta_errors(self._location):
            if table := self._latest():
                self._tidy()
                self._vacuum(table)

    def _application(self) -> str:
        return f"ppmq-{self._checkpoint.query_id()}"

    def _latest(self) -> DeltaTable | None:
        if self._table is None:
            self._table = open_table(self._location)
        else:
            self._table.update_incremental()
        return self._table

    def _synced(self, version: int) -> AbstractContextManager[None]:
        return self._local_log.writing(version) if self._local_log else nullcontext()

    @contextmanager
    def _committing(self, table: DeltaTable) -> Iterator[None]:
        """A checkpoint of the log forgets removed files past the table's retention, so those go first."""
        properties = table.metadata().configuration
        interval = int(properties.get(_CHECKPOINT_INTERVAL, _USUAL_CHECKPOINT_INTERVAL))
        version = table.version() + 1
        if _RETENTION in properties and (version + 1) % interval == 0:
            self._vacuum(table)
        with self._synced(table.version() + 1):
            yield

    def _vacuum(self, table: DeltaTable) -> None:
        """Delete only files that the log names. A full vacuum would take any other file in the folder too."""
        hours = None if _RETENTION in table.metadata().configuration else _RETENTION_HOURS
        with self._synced(table.version() + 1):
            table.vacuum(hours, dry_run=False, enforce_retention_duration=False, full=False)

    def _create(self) -> DeltaTable:
        partition_by = list(self._layout.partition_by)
        with self._synced(0):
            self._table = DeltaTable.create(self._location, self._schema, "ignore", partition_by)
        return self._table

    def _append(self, table: DeltaTable, files: list[Path], properties: CommitProperties) -> None:
        batches = (batch for file in files for batch in pyarrow.parquet.ParquetFile(file).iter_batches())
        reader = pa.RecordBatchReader.from_batches(
            self._schema, (batch.cast(self._schema) for batch in batches)
        )
        with self._committing(table):
            write_deltalake(table, reader, mode="append", schema_mode="merge", commit_properties=properties)

    def _tidy(self) -> None:
        """Remove old days and merge small files. After a conflict, the next batch does so."""
        table = self._latest()
        assert table is not None
        with suppress(CommitFailedError):
            self._remove_old_days(table)
            counted_bytes = 0  # The files of the step before do not count towards rewriting larger ones.
            for target_bytes in _TARGET_BYTES:
                small = range(counted_bytes, counted_bytes := target_bytes // _SMALL_FILES)
                if _most_small_files(table, small) >= _SMALL_FILES:
                    with self._committing(table):
                        table.optimize.compact(target_size=target_bytes, max_concurrent_tasks=1)

    def _remove_old_days(self, table: DeltaTable) -> None:
        if self._keep_ns is None or (column := self._layout.day_column) is None:
            return
        oldest = (datetime.now(self._zone) - timedelta(microseconds=self._keep_ns // 1000)).date().isoformat()
        if any((partition.get(column) or oldest) < oldest for partition in table.partitions()):
            name = column.replace('"', '""')
            with self._committing(table):
                table.delete(f"\"{name}\" < '{oldest}'")


def is_remote(location: str) -> bool:
    return location.startswith("s3://")


@contextmanager
def delta_errors(location: str) -> Iterator[None]:
    """Besides its own errors, deltalake raises ValueError, RuntimeError and even a bare Exception."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        cause = " ".join(_CAUSE_ARROW.sub(":", str(error)).split())
        raise TableError(f"Delta table {location}: {cause}") from None


def open_table(location: str, version: int | None = None) -> DeltaTable | None:
    if not is_remote(location) and not Path(location, "_delta_log").is_dir():
        return None
    try:
        return DeltaTable(location, version)
    except TableNotFoundError:
        return None


def table_layout(table: DeltaTable) -> Layout:
    columns = types.StructType.fromJson(json.loads(table.schema().to_json()))
    return Layout(columns, table.metadata().partition_columns)


def delta_layout(location: str) -> Layout | None:
    """Return the table's layout, or None if it is yet to be made."""
    with delta_errors(location):
        if table := open_table(location):
            return table_layout(table)
    if not is_remote(location) and any(Path(location).rglob("*.parquet")):
        raise Error(f"{location} has Parquet files that a new Delta table would hide; name another folder")
    return None


def _most_small_files(table: DeltaTable, small_bytes: range) -> int:
    """Return the count in the partition that has the most. Python's dates could not hold every partition."""
    files = pa.table(table.get_add_actions(flatten=True))
    small = files.filter(
        pa.array([size in small_bytes for size in files["size_bytes"].to_pylist()], pa.bool_())
    )
    keys = {
        str(index): small[f"partition.{name}"]
        for index, name in enumerate(table.metadata().partition_columns)
    }
    if not keys:
        return len(small)
    counts = pa.table(keys).group_by(list(keys)).aggregate([([], "count_all")])
    return max(counts["count_all"].to_pylist(), default=0)
