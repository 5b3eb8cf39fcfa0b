"""A Parquet folder that holds each row once for any reader, not only for Spark.

A batch is written beside the checkpoint, out of readers' sight. One atomic write then decides it, and its
files move into the folder. After a crash a decided batch finishes moving, and any other is discarded.
"""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow.parquet
from msgspec import Struct, json
from pyspark.sql import DataFrame, Observation
from pyspark.sql import functions as F

from ppmq.protocol.errors import Error
from ppmq.spark.checkpoint import Checkpoint, local_location, sync_path, sync_tree
from ppmq.spark.packaging import is_local


class _Decision(Struct):
    query: str
    batch: int
    digest: str
    attempt: str  # the folder under staging/ that has its files


class ParquetSink:
    def __init__(self, folder: Path, partition_by: Sequence[str], checkpoint: Checkpoint) -> None:
        self._folder = folder
        self._partition_by = partition_by
        self._checkpoint = checkpoint
        self._staging = checkpoint.folder / "staging"
        self._decision_file = checkpoint.folder / "parquet.json"
        self.published_rows = 0

    def recover(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        sync_path(self._folder.parent)
        self._publish()

    def write(self, rows: DataFrame, batch: int) -> None:
        """For `foreachBatch`. A replay is written too, and thrown away: Spark's state advances only so."""
        attempt = _Decision(
            self._checkpoint.query_id(), batch, self._checkpoint.digest(batch), uuid.uuid4().hex
        )
        self._stage(rows, self._staging / attempt.attempt)
        last = self._last_decision()
        if last is None or last.query != attempt.query or last.batch < batch:
            self._decide(attempt)
        elif (last.batch, last.digest) != (batch, attempt.digest):
            raise Error(
                f"the checkpoint {self._checkpoint.folder} was damaged or set back: its batch {batch} "
                f"is not the one in {self._folder}, which has those up to {last.batch}"
            )
        else:
            self._checkpoint.sync()  # the replay wrote its state files anew
        self._publish()

    def _stage(self, rows: DataFrame, staged: Path) -> None:
        if is_local(rows.sparkSession.sparkContext.master):
            rows.write.parquet(local_location(staged), partitionBy=list(self._partition_by))
            return
        # Spark reports success even if each executor wrote to a disk of its own. Counting costs time.
        written = Observation()
        counted = rows.observe(written, F.count(F.lit(1)).alias("rows"))
        counted.write.parquet(local_location(staged), partitionBy=list(self._partition_by))
        expected, found = written.get.get("rows", 0), sum(count for _, count in _files(staged))
        if found < expected:
            raise Error(
                f"the executors wrote {expected:,} rows to {staged}, but this host sees {found:,} there; "
                "on a cluster, the Checkpoint must be a folder that all hosts share"
            )

    def _last_decision(self) -> _Decision | None:
        if not self._decision_file.exists():
            return None
        return json.decode(self._decision_file.read_bytes(), type=_Decision)

    def _decide(self, decision: _Decision) -> None:
        draft = self._decision_file.with_suffix(".new")
        draft.write_bytes(json.encode(decision))
        sync_path(draft)
        sync_tree(self._staging)
        self._checkpoint.sync()
        draft.replace(self._decision_file)

    def _publish(self) -> None:
        if decision := self._last_decision():
            sync_path(self._checkpoint.folder)  # here, as the run that decided may have been killed at once
            staged = self._staging / decision.attempt
            for file, rows in _files(staged):
                self._move(file, file.relative_to(staged).with_name(f"{decision.batch:010}-{file.name}"))
                self.published_rows += rows
        shutil.rmtree(self._staging, ignore_errors=True)

    def _move(self, file: Path, relative: Path) -> None:
        """Safe to repeat. The staged file goes only once the other is on disk."""
        target = self._folder / relative
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            file.replace(target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            draft = target.with_name(f".{target.stem}.new")  # a name that readers pass over
            shutil.copyfile(file, draft)
            sync_path(draft)
            os.replace(draft, target)
        for parent in relative.parents:
            sync_path(self._folder / parent)


def _files(staged: Path) -> Iterator[tuple[Path, int]]:
    """Those that have rows, and how many."""
    for file in sorted(staged.rglob("part-*.parquet")):
        is_of_killed_task = file.relative_to(staged).parts[0] == "_temporary"
        if not is_of_killed_task and (rows := pyarrow.parquet.read_metadata(file).num_rows):
            yield file, rows
