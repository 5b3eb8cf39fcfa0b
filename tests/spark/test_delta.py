"""The Delta sink on a local disk."""

import json
import random
from datetime import UTC, date, datetime, timedelta

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import ppmq
from ppmq.spark.checkpoint import Checkpoint
from ppmq.spark.failures import TableError
from ppmq.spark.sinks.delta import DeltaSink, delta_errors, delta_layout
from ppmq.spark.sinks.delta_log import LocalLog
from ppmq.spark.sinks.layout import Layout
from tests.spark.rig import delta_column, edit, forget_the_last_commit, put

pytestmark = pytest.mark.timeout(300)


class PowerCut(BaseException):
    pass


def write(folder, rows, batch, end=None, partition_by=(), keep_ns=None):
    (folder / "checkpoint/offsets").mkdir(parents=True, exist_ok=True)
    (folder / "checkpoint/metadata").write_text(json.dumps({"id": "query"}))
    (folder / f"checkpoint/offsets/{batch}").write_text(f"v1\n{{}}\n{end or batch}")
    layout = Layout(rows.schema, partition_by)
    sink = DeltaSink(str(folder / "table"), layout, Checkpoint(folder / "checkpoint"), keep_ns, UTC)
    sink.recover()
    return sink.write(rows, batch)


def test_small_files_are_compacted_and_the_last_batch_is_still_known(spark, tmp_path):
    for batch in range(10):
        assert write(tmp_path, spark.range(batch, batch + 1, numPartitions=1), batch) == 1
    assert len(DeltaTable(tmp_path / "table").file_uris()) == 1
    assert write(tmp_path, spark.range(9, 10), 9) == 0
    for batch, end in ((9, "other rows"), (8, None)):
        with pytest.raises(ppmq.Error, match="damaged or set back"):
            write(tmp_path, spark.range(1), batch, end)
    assert delta_column(tmp_path / "table", "id") == list(range(10))


def test_a_large_file_is_not_rewritten_for_a_few_tiny_ones(spark, tmp_path):
    write_deltalake(tmp_path / "table", pa.table({"id": random.Random(1).sample(range(1 << 62), 400_000)}))
    (large,) = DeltaTable(tmp_path / "table").file_uris()
    for number in range(8):
        write_deltalake(tmp_path / "table", pa.table({"id": [number]}), mode="append")
    write(tmp_path, spark.range(1, numPartitions=1), 0)
    assert large in DeltaTable(tmp_path / "table").file_uris()


@pytest.mark.parametrize("emptied", ["_delta_log/*2.json", "part-*.parquet", None])
def test_a_commit_that_a_power_cut_tore_is_undone_and_written_again(spark, tmp_path, monkeypatch, emptied):
    def cut(*_):
        raise PowerCut

    write(tmp_path, spark.range(1), 0)
    synced = set((tmp_path / "table").rglob("*"))
    with monkeypatch.context() as patch:
        patch.setattr(LocalLog, "_sync", cut)
        with pytest.raises(PowerCut):
            write(tmp_path, spark.range(1, 2), 1)
    if emptied:
        (file,) = set((tmp_path / "table").glob(emptied)) - synced
        file.write_bytes(b"")
    assert write(tmp_path, spark.range(1, 2), 1) == (1 if emptied else 0)
    assert delta_column(tmp_path / "table", "id") == [0, 1]


def test_what_others_did_to_the_table_after_a_kill_is_not_taken_for_damage(spark, tmp_path):
    write(tmp_path, spark.range(2, numPartitions=1), 0)
    (tmp_path / "checkpoint/delta.unsynced").write_text("1")
    table = DeltaTable(tmp_path / "table")
    table.delete("id = 0")
    table.vacuum(0, dry_run=False, enforce_retention_duration=False)
    write(tmp_path, spark.range(2, 3), 1)
    assert delta_column(tmp_path / "table", "id") == [1, 2]


def test_removed_files_are_deleted_before_a_checkpoint_of_the_log_forgets_them(spark, tmp_path):
    properties = {"delta.deletedFileRetentionDuration": "interval 0 seconds", "delta.checkpointInterval": "3"}
    write_deltalake(tmp_path / "table", pa.table({"id": [0]}), configuration=properties)
    (removed,) = (tmp_path / "table").glob("*.parquet")
    write_deltalake(tmp_path / "table", pa.table({"id": [1]}), mode="overwrite")
    write(tmp_path, spark.range(2, 3), 0)
    assert (tmp_path / "table/_delta_log/_last_checkpoint").exists()
    assert not removed.exists()
    assert delta_column(tmp_path / "table", "id") == [1, 2]


def test_a_day_past_the_year_9999_does_not_stop_the_table(spark, tmp_path):
    rows = spark.sql("SELECT 1 AS n, to_date(timestamp_seconds(1710032523123)) AS day")
    assert write(tmp_path, rows, 0, partition_by=["day"], keep_ns=10**9) == 1
    assert pa.table(DeltaTable(tmp_path / "table").scan()).num_rows == 1


def test_a_column_with_a_collation_fits_the_table_that_it_made(spark, tmp_path):
    rows = spark.sql("SELECT 'a' COLLATE UTF8_LCASE AS name, array('b' COLLATE UNICODE_CI) AS names")
    write(tmp_path, rows, 0)
    assert list(delta_layout(str(tmp_path / "table")).changes_to(Layout(rows.schema), may_add=True)) == []


def test_whatever_deltalake_raises_is_one_plain_line():
    with pytest.raises(TableError) as raised, delta_errors("t"):
        raise Exception("Json error\n  \x1b[31m↳\x1b[0m its cause")
    assert str(raised.value) == "Delta table t: Json error: its cause"


def test_new_columns_are_added_old_days_go_and_other_changes_are_refused(serve_pipeline, verb, tmp_path):
    table, today = tmp_path / "table", datetime.now(UTC).date()
    schema = "n INT, day DATE, kind STRING, at TIMESTAMP, e STRUCT<a: INT>"
    sql = "SELECT * EXCEPT (key, value, topic, offset, timestamp, priority, route_key) FROM messages"
    to = {"Delta": str(table), "PartitionBy": ["kind", "day"], "Keep": "1w"}
    daemon = serve_pipeline({"History": {"Size": 9}}, Schema=schema, Sql=sql, To=to)
    old = {"n": 0, "day": str(today - timedelta(days=9))}
    kept = {"n": 1, "day": str(today - timedelta(days=5)), "kind": "a/b %41", "at": "2030-01-02T03:04:05Z"}
    put(daemon, old, kept, {"n": 2})
    verb(daemon, "pipeline", "run", "--once")

    forget_the_last_commit(daemon)
    edit(daemon, Schema=schema.replace("a: INT>", "a: INT, b: INT>, m INT"))
    put(daemon, {"n": 3, "day": str(today), "m": 4, "e": {"b": 5}})
    assert verb(daemon, "pipeline", "run", "--once").endswith(" 1 written\n")
    first, _, last = DeltaTable(table).to_pyarrow_dataset().to_table().sort_by("n").to_pylist()
    assert (first["kind"], first["day"], first["m"]) == ("a/b %41", date.fromisoformat(kept["day"]), None)
    assert (first["at"], last["m"], last["e"]) == (datetime.fromisoformat(kept["at"]), 4, {"a": None, "b": 5})

    edit(daemon, Schema=schema.replace("n INT", "n STRING"))
    said = verb(daemon, "pipeline", "check", exit_code=2)
    assert "column 'n' was int, and is now string; column 'e.b' is gone" in said
    edit(daemon, To={"Parquet": str(table)})
    assert "is a Delta table" in verb(daemon, "pipeline", "check", exit_code=2)
