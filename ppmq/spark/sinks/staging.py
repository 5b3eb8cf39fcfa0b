"""Has Spark write a batch as Parquet files under the checkpoint, out of readers' sight."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow.parquet
from pyspark.sql import DataFrame, Observation
from pyspark.sql import functions as F

from ppmq.protocol.errors import Error
from ppmq.spark.checkpoint import Checkpoint, local_location
from ppmq.spark.packaging import is_local


class Staging:
    """Each attempt at a batch has a folder of its own."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.folder = checkpoint.folder / "staging"

    def write(self, rows: DataFrame, attempt: str, partition_by: Sequence[str] = ()) -> None:
        staged = self.folder / attempt
        if is_local(rows.sparkSession.sparkContext.master):
            rows.write.parquet(local_location(staged), partitionBy=list(partition_by))
            return
        # Spark reports success even if each executor wrote to a disk of its own. Counting costs time.
        written = Observation()
        counted = rows.observe(written, F.count(F.lit(1)).alias("rows"))
        counted.write.parquet(local_location(staged), partitionBy=list(partition_by))
        expected, found = written.get.get("rows", 0), sum(count for _, count in self.files(attempt))
        if found < expected:
            raise Error(
                f"the executors wrote {expected:,} rows to {staged}, but this host sees {found:,} there; "
                "on a cluster, the Checkpoint must be a folder that all hosts share"
            )

    def files(self, attempt: str) -> Iterator[tuple[Path, int]]:
        """Yield the files that have rows, and how many each has."""
        staged = self.folder / attempt
        for file in sorted(staged.rglob("part-*.parquet")):
            is_of_killed_task = file.relative_to(staged).parts[0] == "_temporary"
            if not is_of_killed_task and (rows := pyarrow.parquet.read_metadata(file).num_rows):
                yield file, rows

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
