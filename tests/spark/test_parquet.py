"""The Parquet sink, stopped at each of its steps."""

import json
import shutil
from itertools import count
from pathlib import Path

import pytest
from pyspark.sql import DataFrameWriter

import ppmq
from ppmq.spark.checkpoint import Checkpoint
from ppmq.spark.sinks.parquet import ParquetSink
from tests.spark.rig import column


class Killed(BaseException):
    pass


@pytest.fixture
def batch(spark):
    return spark.range(4, numPartitions=1).selectExpr("id", "id % 2 AS half")


def started(folder, end=4):
    (folder / "checkpoint/offsets").mkdir(parents=True, exist_ok=True)
    (folder / "checkpoint/metadata").write_text(json.dumps({"id": "query"}))
    (folder / "checkpoint/offsets/0").write_text(f"v1\n{{}}\n{end}")
    sink = ParquetSink(folder / "table", ["half"], Checkpoint(folder / "checkpoint"))
    sink.recover()
    return sink


@pytest.mark.parametrize("renames", range(3))
def test_a_kill_before_any_rename_leaves_each_row_once_after_the_replay(
    batch, tmp_path, monkeypatch, renames
):
    calls = count()

    def replace(path, target, real=Path.replace):
        if next(calls) == renames:
            raise Killed
        return real(path, target)

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(Killed):
        started(tmp_path).write(batch, 0)
    started(tmp_path).write(batch, 0)
    assert column(tmp_path / "table", "id") == [0, 1, 2, 3]


def test_other_rows_under_a_written_batchs_number_are_an_error(batch, tmp_path):
    started(tmp_path).write(batch, 0)
    with pytest.raises(ppmq.Error, match="damaged or set back"):
        started(tmp_path, end=9).write(batch, 0)
    assert column(tmp_path / "table", "id") == [0, 1, 2, 3]


def test_files_on_a_disk_that_the_driver_does_not_share_are_missed_loudly(batch, tmp_path, monkeypatch):
    def write_elsewhere(writer, path, real=DataFrameWriter.parquet, **options):
        real(writer, path, **options)
        shutil.rmtree(Path(path.removeprefix("file:"), "half=1"))

    monkeypatch.setattr(batch.sparkSession.sparkContext, "master", "spark://127.0.0.1:7077")
    monkeypatch.setattr(DataFrameWriter, "parquet", write_elsewhere)
    with pytest.raises(ppmq.Error, match=r"wrote 4 rows .* sees 2 .* all hosts share"):
        started(tmp_path).write(batch, 0)
    assert list((tmp_path / "table").iterdir()) == []
