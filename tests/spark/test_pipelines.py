"""Pipelines from the config, run once at a time against a real daemon."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import duckdb
import pyarrow.parquet
import pytest
import yaml

import ppmq
from ppmq.spark.pipelines.pipeline import Pipeline
from tests.rig import eventually, payloads
from tests.spark.rig import (
    SPARK_PATIENCE_S,
    checkpoint,
    column,
    cursor,
    drain,
    edit,
    forget_the_last_commit,
    put,
    rows,
)

pytestmark = pytest.mark.timeout(300)

EXAMPLES = Path(__file__).parents[2] / "examples"
PER_MINUTE = {
    "Schema": "at TIMESTAMP",
    "Watermark": {"Column": "at", "Delay": "10s"},
    "Sql": "SELECT minute(window.start) AS minute, count(*) AS n FROM messages "
    "GROUP BY window(at, '1 minute')",
}


def at(*times):
    return [{"at": f"2030-01-01T00:{time}Z"} for time in times]


def test_columns_fill_the_fields_of_messages_and_malformed_rows_are_rejected_with_their_reason(
    serve_pipeline, run_once
):
    to = {"Topic": "out", "Key": "ip", "Expires": "until", "RouteKey": "ip", "Priority": "p", "Retain": True}
    daemon = serve_pipeline(
        out={"Dedupe": True, "Expire": True, "Priorities": 2},
        Schema="ip STRING, p INT, until TIMESTAMP",
        Sql="SELECT ip, p, until FROM messages WHERE ip != 'skip'",
        To=to,
        Rejects="bad",
    )
    put(daemon, {"ip": "a", "p": 1, "until": "2100-01-02T03:04:05Z"}, {"ip": "skip"}, {"ip": "b"})
    malformed = {"Payload": '{"ip":"skip","p":"x"}', "Key": "k", "RouteKey": "r", "Tags": {"host": "h"}}
    daemon.connect().publish(malformed, {"Payload": "/w==", "Encoding": "base64"}, topic="in")

    assert run_once(daemon) == ["p: 5 read, 2 written, 2 rejected"]
    b, a = drain(daemon)
    assert (a["Key"], a["RouteKey"], a["Priority"]) == ("a", "a", 1)
    assert datetime.fromisoformat(a["Expires"]) == datetime(2100, 1, 2, 3, 4, 5, tzinfo=UTC)
    assert json.loads(b["Payload"]) == {"ip": "b", "p": None, "until": None}
    assert daemon.ask(command="STATS")["topics"]["out"]["retained"] == 2
    text, binary = drain(daemon, "bad")
    assert (text["Payload"], text["GivenKey"], text["RouteKey"]) == (malformed["Payload"], "k", "r")
    assert text["Tags"] == {"host": "h", "origin": "in:4", "reason": "p is not of type INT"}
    assert (binary["Payload"], binary["Encoding"]) == ("/w==", "base64")
    assert cursor(daemon)["lag"] == 0


def test_a_malformed_row_stops_a_pipeline_without_rejects_until_it_is_dropped(serve_pipeline, run_once):
    daemon = serve_pipeline(Schema="n INT", Sql="SELECT n FROM messages WHERE n > 0")
    put(daemon, {"n": 1}, {"n": "many"}, {"n": 3})
    with pytest.raises(ppmq.Error, match="pipeline 'p': the message at offset 2 does not fit: n is not"):
        run_once(daemon)
    assert (drain(daemon), cursor(daemon)["lag"]) == ([], 3)

    edit(daemon, Rejects="drop")
    assert run_once(daemon) == ["p: 3 read, 2 written, 1 dropped"]
    assert rows(daemon) == [{"n": 1}, {"n": 3}]


def test_a_final_window_comes_once_when_it_closes_and_late_rows_are_counted(serve_pipeline, run_once):
    daemon = serve_pipeline(**PER_MINUTE, Emit="final")
    put(daemon, *at("00:01", "00:59", "01:30"))
    run_once(daemon)
    assert rows(daemon) == [{"minute": 0, "n": 2}]

    put(daemon, *at("00:30", "01:40", "02:30"))
    assert run_once(daemon) == ["p: 3 read, 1 written, 1 behind the watermark"]
    assert rows(daemon) == [{"minute": 1, "n": 2}]


def test_a_quiet_window_closes_and_a_row_without_a_time_is_counted(serve_pipeline, run_once):
    watermark = {"Column": "at", "Delay": "1ms", "Idle": "1ms"}
    sql = "SELECT topic, count(*) AS n FROM messages WHERE n > 0 GROUP BY topic, window(at, '2 milliseconds')"
    daemon = serve_pipeline(
        From=["in", "other"], Schema="at TIMESTAMP, n INT", Watermark=watermark, Emit="final", Sql=sql
    )
    put(daemon, {"at": "2030-01-01", "n": 1}, {"n": 1})
    put(daemon, {"at": "2030-01-01", "n": 1}, topic="other")
    assert run_once(daemon) == ["p: 3 read, 2 written, 1 dropped"]
    assert sorted(row["topic"] for row in rows(daemon)) == ["in", "other"]
    assert cursor(daemon, topic="other")["lag"] == 0


def test_a_batch_fits_a_limit_that_a_pattern_sets(serve, run_once):
    daemon, taken = (
        serve(
            AutoCreate=True,
            Patterns=[{"Name": "out/#", "MaxQueued": 2}],
            Topics=[{"Name": "in"}],
            Pipelines=[
                {"Name": "p", "From": "in", "Sql": "SELECT offset FROM messages", "To": {"Topic": "out/a"}}
            ],
        ),
        [],
    )
    put(daemon, "a", "b", "c")
    drain(daemon, "out/a")

    def has_all():
        taken.extend(row["offset"] for row in rows(daemon, "out/a"))
        return len(taken) >= 3

    with ThreadPoolExecutor() as pool:
        pool.submit(eventually, has_all, 90)
        run_once(daemon)
    assert taken == [1, 2, 3]


def test_a_replayed_batch_is_neither_published_nor_counted_twice(serve_pipeline, run_once):
    daemon = serve_pipeline(Schema="n INT", Sql="SELECT sum(n) AS total FROM messages", Rejects="bad")
    daemon.ask(command="DECLARE", topic="in", cursor="holds the log, as the pipeline's would")
    put(daemon, {"n": 1}, {"n": 2}, "malformed")
    run_once(daemon)
    forget_the_last_commit(daemon)
    put(daemon, {"n": 4})
    run_once(daemon)
    assert rows(daemon) == [{"total": 3}, {"total": 7}]
    assert payloads(drain(daemon, "bad")) == ["malformed"]


def test_rejects_that_a_kill_left_of_several_batches_fit_into_a_small_topic(
    serve_pipeline, run_once, monkeypatch
):
    daemon, rejected = serve_pipeline(bad={"MaxQueued": 1}, Schema="n INT", Rejects="bad"), []
    put(daemon, "a", "b")
    with monkeypatch.context() as killed:
        killed.setattr(Pipeline, "account", lambda *_: None)
        run_once(daemon)

    def has_both():
        rejected.extend(payloads(drain(daemon, "bad")))
        return len(rejected) >= 2

    with ThreadPoolExecutor() as pool:
        pool.submit(eventually, has_both, SPARK_PATIENCE_S)
        run_once(daemon)
    assert (rejected, cursor(daemon)["lag"]) == (["a", "b"], 0)


def test_parquet_is_split_by_the_day_of_its_time_zone_and_no_replay_adds_a_row(
    serve_pipeline, run_once, tmp_path
):
    table = tmp_path / "table"
    daemon = serve_pipeline(
        Schema="n INT, at TIMESTAMP",
        Sql="SELECT n, at, to_date(at) AS day FROM messages WHERE n > 0",
        TimeZone="Asia/Tokyo",
        To={"Parquet": str(table), "PartitionBy": ["day"]},
    )
    daemon.ask(command="DECLARE", topic="in", cursor="holds the log, as the pipeline's would")
    put(daemon, {"n": 1, "at": "2030-01-01T14:00:00Z"}, {"n": 2, "at": "2030-01-01T16:00:00Z"})
    assert run_once(daemon) == ["p: 2 read, 2 written"]
    shutil.copytree(checkpoint(daemon), tmp_path / "older")
    forget_the_last_commit(daemon)
    put(daemon, {"n": 0})
    run_once(daemon)
    shutil.rmtree(checkpoint(daemon))
    shutil.copytree(tmp_path / "older", checkpoint(daemon))
    with pytest.raises(ppmq.Error, match="set back: it ends at offset 2, but all up to 3 is done"):
        run_once(daemon)

    assert column(table, "n") == [1, 2]
    days = duckdb.sql(f"SELECT n, day::TEXT FROM '{table}/**/*.parquet' ORDER BY n").fetchall()
    assert days == [(1, "2030-01-01"), (2, "2030-01-02")]
    assert min(pyarrow.parquet.read_table(table)["at"].to_pylist()) == datetime(2030, 1, 1, 14, tzinfo=UTC)


def test_messages_that_max_bytes_dropped_stop_it_until_they_are_skipped(serve_pipeline, run_once):
    daemon = serve_pipeline(
        source={"MaxBytes": "64KiB", "WhenFull": "drop"}, Sql="SELECT offset FROM messages"
    )
    for _ in range(20):
        put(daemon, "x" * 10_000)
    with pytest.raises(ppmq.Error, match=r"offsets 1 to \d+ are gone.*--skip-lost"):
        run_once(daemon)

    [line] = run_once(daemon, skip_lost=True)
    offsets = [row["offset"] for row in rows(daemon)]
    assert 1 < offsets[0] < 20
    assert offsets == list(range(offsets[0], 21))
    assert line.endswith("1 gap skipped")


def test_the_block_list_example_blocks_the_guessers_and_scanners_alone(serve, run_once):
    example = yaml.safe_load((EXAMPLES / "blocklist.yaml").read_text())
    daemon = serve(**{key: example[key] for key in ("Subscribers", "Topics", "Pipelines")})
    for name in ("sshd", "nginx"):
        put(daemon, *(EXAMPLES / f"{name}.log").read_text().splitlines(), topic=name)
    run_once(daemon)
    blocked = {row["ip"]: row["hits"] for row in rows(daemon, "blocklist", "firewall")}
    assert blocked == {"203.0.113.7": 6, "2001:db8::bad": 5, "198.51.100.23": 6}


def test_its_files_stay_on_this_host_whatever_hadoops_default_file_system_is(serve_pipeline, run_once, spark):
    daemon = serve_pipeline(Sql="SELECT value FROM messages", To={"Parquet": "table"}, Checkpoint="c #1?%41")
    put(daemon, "a")
    hadoop = spark.sparkContext._jsc.hadoopConfiguration()
    hadoop.set("fs.defaultFS", "elsewhere:///")
    try:
        assert run_once(daemon) == ["p: 1 read, 1 written"]
    finally:
        hadoop.set("fs.defaultFS", "file:///")
    assert column(daemon.folder / "table", "value") == ["a"]


def test_files_that_a_power_cut_left_empty_do_not_stop_a_pipeline(serve_pipeline, run_once):
    daemon = serve_pipeline(Sql="SELECT count(*) AS n FROM messages")
    put(daemon, "a")
    (checkpoint(daemon) / "offsets").mkdir(parents=True)
    (checkpoint(daemon) / "offsets/0").write_text('v1\n{}\n{"epoch": "e", "after": 0, "offset": 1}')
    (checkpoint(daemon) / "metadata").touch()
    run_once(daemon)
    # Spark writes a snapshot of the state on a thread of its own, between batches.
    (checkpoint(daemon) / "state/0/0/1.snapshot").touch()
    put(daemon, "b")
    run_once(daemon)
    assert rows(daemon) == [{"n": 1}, {"n": 2}]


def test_a_disks_error_in_a_batch_is_named(serve_pipeline, run_once, tmp_path):
    (tmp_path / "table").mkdir()
    (tmp_path / "table/n=1").touch()
    daemon = serve_pipeline(Schema="n INT", To={"Parquet": str(tmp_path / "table"), "PartitionBy": ["n"]})
    put(daemon, {"n": 1})
    with pytest.raises(ppmq.Error, match=r"^pipeline 'p': FileExistsError: .*n=1"):
        run_once(daemon)
