"""Which edits a pipeline's checkpoint and table take, and `ppmq pipeline reset`."""

import json
import time

import msgspec
import pytest

import ppmq
from ppmq.config.pipelines import PipelineSettings
from ppmq.protocol.times import format_instant
from ppmq.spark.checkpoint import Checkpoint
from ppmq.spark.pipelines.checks import locked
from ppmq.spark.pipelines.definition import define
from ppmq.spark.pipelines.edits import check_checkpoint
from ppmq.spark.pipelines.pipeline import Pipeline
from ppmq.spark.sinks.parquet import ParquetSink
from tests.rig import payloads
from tests.spark.rig import checkpoint, column, cursor, drain, edit, forget_the_last_commit, put, rows

pytestmark = pytest.mark.timeout(300)

SCHEMA = "ip STRING, host STRING, sent INT, got INT, t TIMESTAMP, u TIMESTAMP"
SUMS = "SELECT ip, sum(sent) AS sent, sum(got) AS got FROM messages GROUP BY ip"
SWAPPED = "SELECT ip, sum(got) AS got, sum(sent) AS sent FROM messages GROUP BY ip"
WINDOWS = "SELECT count(*) AS n, max(now()) AS at FROM messages GROUP BY window(t, '1 minute')"
BY_DAY = "SELECT count(*) AS n FROM messages GROUP BY to_date(t)"
INNER = "SELECT ip, sum(a) AS a FROM (SELECT ip, sent AS a FROM messages) GROUP BY ip"
AGE = "SELECT max(unix_timestamp() - sent) AS age, max(current_time()::string) AS at FROM messages"
PLAIN = "SELECT ip FROM messages"
HISTORY = {"History": {"Size": 100}}


def watermark(column, delay_s):
    return {"Watermark": {"Column": column, "Delay": delay_s * 10**9}}


@pytest.fixture
def edited(spark, tmp_path):
    """Holds an edit against a checkpoint that has finished a batch of the SQL."""

    def check(sql, keys):
        before = {"Name": "p", "From": ["in"], "To": {"Topic": "out"}, "Schema": SCHEMA, "Sql": sql}
        before |= watermark("t", 1)
        old, new = (
            define(spark, msgspec.convert(each, PipelineSettings)) for each in (before, before | keys)
        )
        for log in ("offsets", "commits"):
            (tmp_path / log).mkdir()
            (tmp_path / log / "0").write_text('v1\n{}\n{"epoch": "e", "after": 0, "offset": 1}')
        old.store(Checkpoint(tmp_path))
        check_checkpoint(spark, new, Checkpoint(tmp_path))
        return "taken"

    return check


@pytest.mark.parametrize(
    ("sql", "keys"),
    [
        (
            SUMS,
            {"Sql": "select ip a,\n SUM(m.sent) + 1 b, sum(got) c from messages m where got > 0 group by 1"},
        ),
        (SUMS, {"Sql": f"{SUMS} HAVING sum(sent) > 5", "Schema": f"extra INT, {SCHEMA}", "Nulls": ["-"]}),
        (WINDOWS, watermark("t", 60) | {"TimeZone": "Asia/Tokyo"}),
        (AGE, {"Nulls": ["-"]}),
        (PLAIN, {"Sql": "SELECT host FROM messages", "Emit": "final"}),
    ],
)
def test_an_edit_that_leaves_the_states_meaning_alone_is_taken(edited, sql, keys):
    assert edited(sql, keys) == "taken"


@pytest.mark.parametrize(
    ("sql", "keys", "change"),
    [
        (
            SUMS,
            {"Sql": SWAPPED},
            r"holds sum\(sent\), sum\(got\) by ip, but .* sum\(got\), sum\(sent\) by ip",
        ),
        (SUMS, {"Sql": SUMS.replace("ip", "host")}, "by ip, but .* by host"),
        (SUMS, {"Schema": SCHEMA.replace("ip STRING", "ip INT")}, "by ip STRING, but .* by ip INT"),
        (INNER, {"Sql": INNER.replace("sent", "got")}, r"sum\(sent\) by ip, but .* sum\(got\) by ip"),
        (f"SELECT sent FROM ({SUMS})", {"Sql": f"SELECT got FROM ({SUMS})"}, r"now needs sum\(got\)"),
        (WINDOWS, {"Sql": WINDOWS.replace("1 minute", "2 minutes")}, "a window or an expression"),
        (WINDOWS, {"Emit": "final"}, "Emit: updates"),
        (SUMS, watermark("u", 1), "followed the column t, not u"),
        (SUMS, {"Watermark": None}, "followed the column t, so the Watermark cannot be removed"),
        (BY_DAY, {"TimeZone": "Asia/Tokyo"}, "its state holds"),
        (
            "SELECT DISTINCT ip FROM messages",
            {"Sql": "SELECT DISTINCT host FROM messages"},
            "distinct rows by ip",
        ),
        (PLAIN, {"Sql": SUMS}, "holds nothing"),
        (PLAIN, {"From": ["in", "other"]}, "From is now in, other, but its checkpoint is of in"),
    ],
)
def test_an_edit_that_changes_what_is_stored_is_refused_with_the_way_out(edited, sql, keys, change):
    with pytest.raises(ppmq.Error, match=f"{change}.*ppmq pipeline reset p"):
        edited(sql, keys)


def test_swapped_sums_are_refused_until_a_reset_counts_them_afresh(serve_pipeline, verb):
    daemon, row = serve_pipeline(HISTORY, Schema=SCHEMA, Sql=SUMS), {"ip": "a", "sent": 1000, "got": 1}
    put(daemon, row)
    verb(daemon, "pipeline", "run", "--once")
    assert rows(daemon) == [row]

    edit(daemon, Sql=SWAPPED)
    put(daemon, row)
    for words in (["check"], ["run", "--once"]):
        assert "ppmq pipeline reset p" in verb(daemon, "pipeline", *words, exit_code=2)
    said = verb(daemon, "pipeline", "reset", "p", "--to", "earliest", exit_code=2)
    assert "repeats 1 message (offsets 1 to 1)" in said
    assert cursor(daemon)["offset"] == 1

    verb(daemon, "pipeline", "reset", "p", "--to", "earliest", "--yes")
    verb(daemon, "pipeline", "run", "--once")
    assert rows(daemon) == [{"ip": "a", "sent": 2000, "got": 2}]


def test_a_checkpoint_without_a_definition_and_with_one_topics_offsets_goes_on(serve_pipeline, run_once):
    daemon, row = serve_pipeline(HISTORY, Schema=SCHEMA, Sql=SUMS), {"ip": "a", "sent": 1000, "got": 1}
    put(daemon, row)
    run_once(daemon)
    (checkpoint(daemon) / "definition.json").unlink()
    *header, end = (offsets := checkpoint(daemon) / "offsets/0").read_text().splitlines()
    offsets.write_text("\n".join([*header, json.dumps(json.loads(end)["topics"]["in"])]))
    put(daemon, row)
    run_once(daemon)
    assert rows(daemon) == [row, {"ip": "a", "sent": 2000, "got": 2}]


def test_a_reset_finishes_a_decided_batch_and_keeps_the_tables_layout(
    serve_pipeline, verb, tmp_path, monkeypatch
):
    to = {"Parquet": str(tmp_path / "table"), "PartitionBy": ["half"]}
    sql = "SELECT n, n % 2 AS half FROM messages"
    daemon = serve_pipeline(Schema="n INT", Sql=sql, To=to, Rejects="bad")
    put(daemon, {"n": 1}, "malformed", {"n": 2})
    with monkeypatch.context() as killed:
        killed.setattr(ParquetSink, "_publish", lambda _: 0)
        killed.setattr(Pipeline, "account", lambda *_: None)
        verb(daemon, "pipeline", "run", "--once")
    forget_the_last_commit(daemon)
    put(daemon, {"n": 3})

    assert "skips 1 message (offsets 4 to 4)" in verb(
        daemon, "pipeline", "reset", "p", "--to", "latest", "--yes"
    )
    assert column(tmp_path / "table", "n") == [1, 2]
    assert payloads(drain(daemon, "bad")) == ["malformed"]
    for keys, change in (
        ({"Schema": "n BIGINT"}, "column 'n' was int, and is now bigint"),
        ({"Schema": "n INT", "Sql": sql.replace("n,", "n, 1 AS m,")}, "column 'm' is new"),
        ({"Sql": sql, "To": to | {"PartitionBy": []}}, "PartitionBy was [half], and is now []"),
    ):
        edit(daemon, **keys)
        assert change in verb(daemon, "pipeline", "check", exit_code=2)


def test_a_reset_goes_to_an_offset_or_a_time_and_not_while_it_runs(serve_pipeline, verb):
    daemon = serve_pipeline(HISTORY)
    put(daemon, "a", "b")
    between = format_instant(time.time_ns())
    put(daemon, "c")

    def reset(to, **expected):
        return verb(daemon, "pipeline", "reset", "p", "--to", to, "--yes", **expected)

    for to, offset in (("latest", 3), (between, 2), (2, 1), ("2001-01-01", 0)):
        reset(to)
        assert cursor(daemon)["offset"] == offset
    assert "from an offset of 1 to 4" in reset(9, exit_code=1)
    assert "write earliest, latest" in reset("yesterday", exit_code=2)
    with locked(Checkpoint(checkpoint(daemon))):
        assert "it is running" in reset("latest", exit_code=1)
    daemon.ask(command="REPORT", topic="in", cursor="p", health={"state": "running"})
    assert "on another host" in reset("latest", exit_code=1)
    assert cursor(daemon)["offset"] == 0


def test_a_reset_that_was_interrupted_must_be_run_again(serve_pipeline, verb, monkeypatch):
    daemon = serve_pipeline(HISTORY)
    with monkeypatch.context() as killed:
        killed.setattr("ppmq.spark.pipelines.reset._forget", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            verb(daemon, "pipeline", "reset", "p", "--to", "latest", "--yes")
    assert "was interrupted" in verb(daemon, "pipeline", "run", "--once", exit_code=2)
    verb(daemon, "pipeline", "reset", "p", "--to", "latest", "--yes")
    assert verb(daemon, "pipeline", "check").startswith("p: in -> out")
