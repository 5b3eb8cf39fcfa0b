"""`ppmq pipeline run` on a real master and two workers, over TLS, while its parts are killed."""

import os
import signal
import subprocess
from contextlib import closing, contextmanager

import pytest

from tests.network_rig import PASSWORD, Authority, user
from tests.rig import PPMQ, eventually, payloads, unused_port
from tests.spark.rig import SPARK_PATIENCE_S, Cluster, column, cursor, drain, kill_tree, put, rows

COMMON = {"From": "in", "Schema": "n INT", "Sql": "SELECT n FROM messages"}
ROUND = 20_000


@pytest.fixture
def cluster(tmp_path):
    (folder := tmp_path / "cluster").mkdir()
    with closing(Cluster(folder)) as cluster:
        yield cluster


@pytest.fixture
def daemon(serve, tmp_path):
    table = {"Parquet": str(tmp_path / "table")}
    return serve(
        Subscribers=[{"Name": "s", "BatchSize": 5000}],
        Topics=[{"Name": "in"}, *({"Name": name, "Subscribers": ["s"]} for name in ("out", "bad"))],
        Tcp={"Listen": f"127.0.0.1:{unused_port()}", "Tls": Authority(tmp_path).tls},
        Users=[user("etl", Subscribe=["in/#"], Publish=["out/#", "bad/#"], Subscribers=["p", "archive"])],
        Pipelines=[
            {"Name": "p", **COMMON, "To": {"Topic": "out"}, "Rejects": "bad"},
            {"Name": "archive", **COMMON, "To": table, "Rejects": "drop", "Every": "1s"},
        ],
    )


@contextmanager
def driving(daemon, cluster, folder):
    (folder / "secret").write_text(PASSWORD)
    login = {
        "PPMQ_SOCKET": f"tls://{daemon.settings['Tcp']['Listen']}",
        "PPMQ_USER": "etl",
        "PPMQ_PASSWORD_FILE": str(folder / "secret"),
        "PPMQ_CA": str(folder / "ca.pem"),
    }
    command, env = [*PPMQ, "pipeline", "run", "--master", cluster.url], daemon.env | cluster.env | login
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        try:
            yield run
        finally:
            if run.poll() is None:
                kill_tree(run.pid)


@pytest.mark.timeout(900)
def test_killing_an_executor_the_daemon_and_the_driver_loses_and_doubles_nothing(
    cluster, daemon, run_once, tmp_path
):
    def wait(condition):
        eventually(lambda: driver.poll() is not None or condition(), SPARK_PATIENCE_S)
        assert driver.poll() is None, driver.communicate()

    def kill_an_executor():
        victim, _ = cluster.executors()
        os.kill(victim, signal.SIGKILL)

    def publish_until_half_written(number):
        put(daemon, *({"n": n} for n in range(number * ROUND, (number + 1) * ROUND)), f"malformed {number}")
        wait(lambda: daemon.ask(command="STATS")["transactions"]["open"])

    cluster.wait()
    with driving(daemon, cluster, tmp_path) as driver:
        for number, kill in enumerate((daemon.restart, kill_an_executor)):
            publish_until_half_written(number)
            kill()
            wait(lambda: cursor(daemon)["lag"] == cursor(daemon, "archive")["lag"] == 0)
        publish_until_half_written(2)
        driver.kill()
        printed, complaints = driver.communicate()
        eventually(lambda: not cluster.executors())
    assert complaints == ""
    assert {line.partition(":")[0] for line in printed.splitlines()} == {"p", "archive"}

    run_once(daemon)
    assert sorted(row["n"] for row in rows(daemon)) == list(range(3 * ROUND))
    assert column(tmp_path / "table", "n") == list(range(3 * ROUND))
    assert payloads(drain(daemon, "bad")) == ["malformed 0", "malformed 1", "malformed 2"]
    assert daemon.ask(command="STATS")["transactions"]["open"] == 0
    assert PASSWORD.encode() not in b"".join(
        path.read_bytes() for path in (daemon.folder / "data/ppmq-pipelines").rglob("*") if path.is_file()
    )
