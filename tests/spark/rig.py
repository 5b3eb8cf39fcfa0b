"""Rows into and out of topics, and a standalone Spark cluster on loopback."""

import json
import os
import signal
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import duckdb
import pyarrow.parquet
import pyspark
from deltalake import DeltaTable

from tests.rig import eventually, payloads, unused_port

SPARK_PATIENCE_S = 240


def put(daemon, *items, topic="in"):
    """Dicts are published as JSON."""
    texts = [item if isinstance(item, str) else json.dumps(item) for item in items]
    assert daemon.connect().publish(*texts, topic=topic)["ok"]


def drain(daemon, topic="out", subscriber="s"):
    peer = daemon.connect().subscribe(topic, subscriber)
    messages = peer.drain()
    peer.close()
    return messages


def rows(daemon, topic="out", subscriber="s"):
    return [json.loads(payload) for payload in payloads(drain(daemon, topic, subscriber))]


def cursor(daemon, name="p", topic="in"):
    return daemon.ask(command="STATS")["topics"][topic]["cursors"][name]


def checkpoint(daemon):
    return daemon.folder / "data/ppmq-pipelines/p"


def forget_the_last_commit(daemon):
    """What a driver leaves if it is killed after the sink has committed, and before Spark has."""
    max((checkpoint(daemon) / "commits").glob("[0-9]*"), key=lambda path: int(path.name)).unlink()


def edit(daemon, **keys):
    daemon.settings["Pipelines"][0].update(keys)
    daemon.write_config()


def column(table, name):
    """Sorted, once pyarrow and DuckDB agree on it."""
    values = sorted(pyarrow.parquet.read_table(table)[name].to_pylist())
    found = duckdb.sql(f"SELECT {name} FROM '{table}/**/*.parquet' ORDER BY 1").fetchall()
    assert [value for (value,) in found] == values
    return values


def delta_column(table, name):
    """Sorted, as DuckDB reads the files that the table's log names."""
    files = DeltaTable(table).to_pyarrow_dataset()
    return [value for (value,) in duckdb.from_arrow(files).select(name).order(name).fetchall()]


def children(pid):
    found = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # the thread has ended
            found += map(int, path.read_text().split())
    return found


def kill_tree(pid):
    below = children(pid)
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    for child in below:
        kill_tree(child)


def _is_executor(pid):
    with suppress(OSError):
        return b"ExecutorBackend" in Path(f"/proc/{pid}/cmdline").read_bytes()


class Cluster:
    """A master and two workers of one core each."""

    def __init__(self, folder):
        self._folder = folder
        self._ui_port, port = unused_port(), unused_port()
        self.url = f"spark://127.0.0.1:{port}"
        (folder / "spark-defaults.conf").write_text(
            "spark.driver.host 127.0.0.1\n"
            "spark.executor.memory 600m\n"
            "spark.executor.extraJavaOptions -XX:TieredStopAtLevel=1\n"
        )
        self.env = {
            "SPARK_HOME": pyspark.__path__[0],
            "SPARK_CONF_DIR": str(folder),
            "SPARK_LOCAL_DIRS": str(folder),
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_DAEMON_JAVA_OPTS": "-XX:TieredStopAtLevel=1 -Dspark.master.rest.enabled=false",
            "PYSPARK_PYTHON": sys.executable,
        }
        self._master = self._start("master.Master", "--port", port, "--webui-port", self._ui_port)
        self._workers = [
            self._start(
                "worker.Worker", "-c", 1, "-m", "1g", "--webui-port", 0, "-d", folder / name, self.url
            )
            for name in ("a", "b")
        ]

    def wait(self):
        eventually(lambda: self._state().get("aliveworkers") == 2, SPARK_PATIENCE_S)

    def executors(self):
        return [pid for worker in self._workers for pid in children(worker.pid) if _is_executor(pid)]

    def close(self):
        for process in (*self._workers, self._master):
            kill_tree(process.pid)
            process.wait()

    def _start(self, role, *words):
        program = Path(pyspark.__path__[0], "bin/spark-class")
        command = [program, f"org.apache.spark.deploy.{role}", "--host", "127.0.0.1", *map(str, words)]
        with (self._folder / "log").open("ab") as log:
            return subprocess.Popen(command, env=os.environ | self.env, stdout=log, stderr=log)

    def _state(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError, ValueError), direct.open(f"http://127.0.0.1:{self._ui_port}/json/") as reply:
            return json.load(reply)
        return {}
