"""The format `ppmq`, as a PySpark program uses it."""

import json
import runpy
import time
from pathlib import Path

import pytest
from pyspark.errors import PySparkException
from pyspark.sql import functions as F

from ppmq.protocol.times import format_instant
from ppmq.spark.checkpoint import Checkpoint
from ppmq.spark.connector.writer import ProducerSequence, batch_sequence
from tests.rig import eventually, payloads
from tests.spark.rig import cursor, drain, put, rows

pytestmark = pytest.mark.timeout(300)

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def daemon(serve):
    return serve(
        Subscribers=[{"Name": "s", "BatchSize": 5000}],
        Topics=[
            {"Name": "in", "Priorities": 2, "History": {"Size": 1000}},
            {"Name": "out", "Priorities": 2, "Subscribers": ["s"]},
        ],
    )


def on(builder, daemon, topic, **options):
    return builder.format("ppmq").options(socket=daemon.socket, topic=topic, **options)


def test_a_batch_is_read_in_splits_and_copied_with_all_its_fields(daemon, session):
    full = {"Payload": "żółw", "Key": "k", "Priority": 1, "RouteKey": "a/b", "Tags": {"x": "y"}}
    before_s = time.time()
    daemon.connect().publish("skipped", full, {"Payload": "/wA=", "Encoding": "base64"}, "left", topic="in")
    topic = on(session.read, daemon, "in", startingOffsets=2, endingOffsets=4, minPartitions=2).load()

    text, binary = topic.withColumns(
        {"value": F.col("value").cast("binary"), "task": F.spark_partition_id()}
    ).collect()
    assert (text.key, text.value, text.topic, text.offset) == ("k", "żółw".encode(), "in", 2)
    assert (text.priority, text.route_key, text.tags) == (1, "a/b", {"x": "y"})
    assert before_s <= text.timestamp.timestamp() <= time.time()
    assert (binary.value, binary.task, text.task) == (b"\xff\x00", 1, 0)

    on(topic.write, daemon, "out").mode("append").save()
    binary, text = drain(daemon)
    assert (binary["Payload"], binary["Encoding"]) == ("/wA=", "base64")
    assert {**text, "Key": text["GivenKey"]}.items() >= full.items()


def test_timestamps_choose_the_rows_by_when_they_were_published(daemon, session):
    def now_ms():
        past_ms = time.time_ns() // 10**6
        return eventually(lambda: (ms := time.time_ns() // 10**6) > past_ms and ms)

    times = []
    for payload in "abc":
        times.append(now_ms())
        put(daemon, payload, payload)
    options = {"startingTimestamp": times[1], "endingTimestamp": format_instant(times[2] * 10**6)}
    assert [row.offset for row in on(session.read, daemon, "in", **options).load().collect()] == [3, 4]


def test_with_asynchronous_progress_tracking_the_cursor_never_passes_the_checkpoint(
    daemon, session, tmp_path
):
    located = on(session.readStream, daemon, "in", cursor="located", checkpointLocation=str(tmp_path)).load()
    writer = located.union(on(session.readStream, daemon, "in", cursor="unlocated").load()).writeStream
    writer = writer.format("noop").trigger(processingTime="50 milliseconds")
    put(daemon, "a")
    query = writer.start(
        checkpointLocation=str(tmp_path),
        asyncProgressTrackingEnabled="true",
        asyncProgressTrackingCheckpointIntervalMs=3_600_000,
    )
    try:
        for payload in "bcd":
            query.processAllAvailable()
            put(daemon, payload)
        query.processAllAvailable()
    finally:
        query.stop()
    checkpoint = Checkpoint(tmp_path)
    stored = json.loads(checkpoint.source_ends(checkpoint.last_batch("commits"))[0])["offset"]
    assert cursor(daemon, "unlocated")["offset"] <= cursor(daemon, "located")["offset"] == stored < 4


def test_a_stream_that_is_not_told_its_checkpoint_lets_go_of_its_last_batch(daemon, session, tmp_path):
    """Otherwise a batch that fills the topic would keep out the message that starts the next one."""
    rows = on(session.readStream, daemon, "in", cursor="c", checkpointLocation="hdfs://elsewhere/c").load()
    writer = rows.writeStream.format("noop").trigger(processingTime="50 milliseconds")
    put(daemon, "a")
    query = writer.start(checkpointLocation=str(tmp_path))
    try:
        for offset, payload in enumerate("bcd", 1):
            query.processAllAvailable()
            assert cursor(daemon, "c")["offset"] == offset
            put(daemon, payload)
    finally:
        query.stop()


def test_a_write_with_a_failing_task_publishes_nothing(daemon, session):
    values = session.range(0, 40_000, numPartitions=2).selectExpr(
        "IF(id = 39999, raise_error('broken'), string(id)) AS value"
    )
    with pytest.raises(Exception, match="broken"):
        on(values.write, daemon, "out").mode("append").save()
    assert drain(daemon) == []


def test_a_stream_takes_what_is_available_in_bounded_batches_and_goes_on_from_there(
    daemon, session, tmp_path
):
    def copy():
        shared = {"checkpointLocation": str(tmp_path)}
        source = on(session.readStream, daemon, "in", cursor="etl", maxOffsetsPerTrigger=2, **shared).load()
        query = on(source.writeStream, daemon, "out", **shared).trigger(availableNow=True).start()
        query.awaitTermination()
        return [progress.numInputRows for progress in query.recentProgress]

    put(daemon, "a", "b", "c")
    assert copy() == [2, 1]
    assert cursor(daemon, "etl")["lag"] == 0
    (tmp_path / "commits/1").unlink()  # as after a kill between our commit and Spark's
    put(daemon, "d")
    copy()
    assert payloads(drain(daemon)) == ["a", "b", "c", "d"]


def test_a_batch_has_a_digest_only_if_its_checkpoint_is_on_this_host(tmp_path):
    folder = tmp_path / "c #1?%41"
    # A bare path may be one of HDFS.
    assert batch_sequence("q", 0, str(folder)) == ProducerSequence("spark-q", 1)
    (folder / "offsets").mkdir(parents=True)
    (folder / "offsets/0").write_text("v1\n{}\n4")
    [digest] = {batch_sequence("q", 0, f"{scheme}{folder}").digest for scheme in ("", "file:", "file://")}
    assert digest


def test_a_stream_fails_on_a_replaced_log_unless_told_not_to(serve, session, tmp_path):
    daemon, seen = serve(DataPath="mem"), []

    def read(**options):
        stream = on(session.readStream, daemon, "t", **options).load().writeStream
        stream = stream.foreachBatch(lambda batch, _: seen.extend(row.value for row in batch.collect()))
        stream.trigger(availableNow=True).start(checkpointLocation=str(tmp_path)).awaitTermination()

    put(daemon, "old", topic="t")
    read()
    put(daemon.restart(), "new", "newer", topic="t")
    with pytest.raises(PySparkException, match="its log was replaced"):
        read()
    read(failOnDataLoss="false")
    assert seen == ["old", "new", "newer"]


def test_the_word_count_example_counts(serve, session, tmp_path, monkeypatch):
    daemon = serve(AutoCreate=True)
    put(daemon, "To be or not to be", topic="lines")
    program = EXAMPLES / "spark_word_count.py"
    # Spark's Python processes take their environment from the context.
    monkeypatch.setitem(session.sparkContext.environment, "PPMQ_SOCKET", daemon.socket)
    runpy.run_path(str(program))["count_words"](session, str(tmp_path))
    counts = {row["word"]: row["count"] for row in rows(daemon, "words")}
    assert counts == {"to": 2, "be": 2, "or": 1, "not": 1}
