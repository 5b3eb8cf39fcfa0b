"""`ppmq pipeline run` with idle windows, a lookup and Delta on S3, while its process is killed."""

import subprocess
from contextlib import closing, contextmanager

import pytest

from tests.rig import PPMQ, eventually
from tests.spark.rig import SPARK_PATIENCE_S, checkpoint, cursor, delta_column, kill_tree, put, rows
from tests.spark.s3 import BUCKET, S3

TABLE = f"s3://{BUCKET}/archive"
ROUND = 1000
COMMON = {"From": ["in", "other"], "Schema": "n INT, ip STRING, t TIMESTAMP", "Every": "200ms"}
BANS = (
    "SELECT ip, count(*) AS hits FROM messages LEFT ANTI JOIN allow USING (ip) "
    "GROUP BY ip, window(t, '1 second')"
)


@pytest.fixture
def s3(tmp_path, monkeypatch):
    (folder := tmp_path / "s3").mkdir()
    with closing(S3(folder)) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        server.wait()
        yield server


@contextmanager
def running(daemon, s3):
    """Yields a function that waits for a condition. The process is killed at the end."""
    with subprocess.Popen([*PPMQ, "pipeline", "run"], env=daemon.env | s3.env, stderr=subprocess.PIPE) as run:

        def wait(condition):
            eventually(lambda: run.poll() is not None or condition(), SPARK_PATIENCE_S)
            assert run.poll() is None, run.communicate()

        try:
            yield wait
        finally:
            if run.poll() is None:
                kill_tree(run.pid)


@pytest.mark.timeout(900)
def test_kills_lose_and_double_nothing_and_a_failing_pipeline_spares_the_others(serve_pipeline, s3, tmp_path):
    (allow := tmp_path / "allow.csv").write_text("ip\nfriend\n")
    archive = {"Name": "archive", **COMMON, "Sql": "SELECT n FROM messages", "To": {"Delta": TABLE}}
    broken = {
        "Name": "broken",
        "From": "other",
        "Sql": "SELECT int(value) AS n FROM messages",
        "To": {"Topic": "bad"},
    }
    daemon = serve_pipeline(
        **COMMON,
        Tables={"allow": {"Csv": str(allow)}},
        Watermark={"Column": "t", "Delay": "1s", "Idle": "2s"},
        Emit="final",
        Sql=BANS,
        others=[archive, broken],
    )
    bans = []

    def publish(number):
        for half, (topic, ip) in enumerate((("in", "friend"), ("other", f"guesser {number}"))):
            numbers = range(number * ROUND + half, (number + 1) * ROUND, 2)
            put(daemon, *({"n": n, "ip": ip, "t": f"203{number}-01-01"} for n in numbers), topic=topic)

    def has_bans(count):
        bans.extend(rows(daemon))
        return len(bans) >= count

    def plans_a_tick():
        return any("tick_us" in path.read_text() for path in checkpoint(daemon).glob("offsets/[0-9]*"))

    def is_archiving():
        return any((checkpoint(daemon).parent / "archive/staging").glob("*/_SUCCESS"))

    publish(0)
    with running(daemon, s3) as wait:
        wait(is_archiving)
    with running(daemon, s3) as wait:
        wait(plans_a_tick)
    with running(daemon, s3) as wait:
        wait(lambda: has_bans(1) and cursor(daemon, "broken", "other")["health"]["state"] == "failed")
        allow.write_text("ip\nguesser 1\nand a line that makes it longer\n")
        publish(1)
        wait(lambda: has_bans(2))
        wait(lambda: not any(cursor(daemon, "archive", topic)["lag"] for topic in COMMON["From"]))
        assert cursor(daemon)["health"]["state"] == "running"
        assert "try_cast" in cursor(daemon, "broken", "other")["health"]["error"]

    assert [*bans, *rows(daemon)] == [{"ip": ip, "hits": ROUND // 2} for ip in ("guesser 0", "friend")]
    assert delta_column(TABLE, "n") == list(range(2 * ROUND))
