"""Moves messages to Parquet through a pipeline, beside Spark's own JSON file source on the same rows.

    .venv/bin/python scripts/bench_spark.py [--messages N] [--rounds N]

It runs two races. In `messages`, which has the goal, the rows are the messages with all of their columns. In
`fields`, the rows are what a Schema parses out of each payload, and the files hold only the bare payloads.

All are streaming queries in one session, timed from planning to their end, after a warm-up. The pipeline's
time includes its syncs, which Spark's own sink does not make. Exits with 1 below the goal.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click
import pyarrow.compute
import pyarrow.parquet
from pyspark.sql import SparkSession
from pyspark.sql.types import StructType

import ppmq
import ppmq.spark
from ppmq.config.loading import load
from ppmq.config.settings import Settings
from ppmq.spark.checkpoint import Checkpoint
from ppmq.spark.launch import running_spark
from ppmq.spark.link import Link
from ppmq.spark.pipelines.pipeline import Pipeline
from ppmq.spark.pipelines.progress import Progress
from ppmq.spark.pipelines.runner import follow

GOAL = 0.7
SCHEMA = "n BIGINT, ip STRING, path STRING, status INT, bytes INT"
RACES = {
    "messages": {"Sql": "SELECT * FROM messages"},
    "fields": {"Schema": SCHEMA, "Sql": "SELECT n, ip, path, status, bytes FROM messages"},
}
MIB = 1 << 20


class Silence(Progress):
    def show(self, *_: object, **__: object) -> None:
        pass


def rows(numbers: range) -> Iterator[str]:
    for n in numbers:
        yield (
            f'{{"n":{n},"ip":"10.{n % 7}.{n % 251}.{n % 241}","path":"/shop/item/{n * 7919 % 100_003}.html",'
            f'"status":{404 if n % 17 == 0 else 200},"bytes":{n * 31 % 50_000}}}'
        )


@contextmanager
def daemon(folder: Path, runs: int) -> Iterator[tuple[Settings, int]]:
    """Has a pipeline for each run, so that each has a cursor that holds the whole log."""
    pipelines = [
        {"Name": f"{race}{run}", "From": "t", "To": {"Parquet": "work/table"}, **entry}
        for race, entry in RACES.items()
        for run in range(runs)
    ]
    settings = {
        "ServerSocket": str(folder / "mq.sock"),
        "DataPath": str(folder / "data"),
        "Topics": [{"Name": "t"}],
        "Pipelines": pipelines,
    }
    config = folder / "ppmq.yaml"
    config.write_text(json.dumps(settings))
    process = subprocess.Popen([sys.executable, "-m", "ppmq", "serve", "--config", config])
    try:
        yield load(config).settings, process.pid
    finally:
        process.terminate()
        process.wait()


def private_bytes(pid: int) -> int:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) << 10


@contextmanager
def watching_memory(pid: int) -> Iterator[list[int]]:
    samples, done = [private_bytes(pid)], threading.Event()

    def sample() -> None:
        while not done.wait(0.1):
            samples.append(private_bytes(pid))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def from_topic(spark: SparkSession, settings: Settings, name: str, work: Path) -> None:
    entry = next(entry for entry in settings.pipelines if entry.name == name)
    with Link(ppmq.Endpoint(settings.server_socket)) as link:
        pipeline = Pipeline(spark, settings, entry, link, Checkpoint(work / "checkpoint"), skip_lost=False)
        if failures := follow([pipeline], Silence(None), once=True):
            raise click.ClickException(failures[0])


def from_files(spark: SparkSession, files: Path, schema: StructType | str, work: Path) -> None:
    writer = spark.readStream.schema(schema).json(str(files)).writeStream.trigger(availableNow=True)
    writer = writer.option("checkpointLocation", str(work / "checkpoint"))
    writer.format("parquet").start(str(work / "table")).awaitTermination()


def rate(move: Callable[[Path], None], work: Path, column: str, messages: int) -> float:
    started = time.perf_counter()
    move(work)
    seconds = time.perf_counter() - started
    numbers = pyarrow.parquet.read_table(work / "table", columns=[column])[column]
    if not len(numbers) == pyarrow.compute.count_distinct(numbers).as_py() == messages:
        raise click.ClickException(f"the table does not have each of the {messages:,} rows once")
    shutil.rmtree(work)
    return messages / seconds


@click.command(help=__doc__)
@click.option("--messages", type=click.IntRange(1), default=2_000_000, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=2, show_default=True)
def main(messages: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name, daemon(folder := Path(name), rounds + 1) as (settings, pid):
        with ppmq.connect(settings.server_socket) as mq:
            mq.stats()
            empty_bytes = private_bytes(pid)
            mq.publish_many("t", rows(range(messages)))
        medians, work = {}, folder / "work"
        with running_spark(None, folder / "spark.log") as spark, watching_memory(pid) as samples:
            ppmq.spark.register(spark)
            topic = spark.read.format("ppmq").options(socket=settings.server_socket, topic="t").load()
            topic.write.json(str(folder / "messages"))
            topic.select("value").write.text(str(folder / "fields"))
            for race, schema, column in (("messages", topic.schema, "offset"), ("fields", SCHEMA, "n")):
                ratios = []
                for run in range(rounds + 1):
                    theirs = rate(partial(from_files, spark, folder / race, schema), work, column, messages)
                    ours = rate(partial(from_topic, spark, settings, f"{race}{run}"), work, column, messages)
                    ratios.append(ours / theirs)
                    title = f"{race}, round {run}" if run else f"{race}, warm-up"
                    print(f"{title}: pipeline {ours:,.0f} rows/s, JSON files {theirs:,.0f}", flush=True)
                medians[race] = statistics.median(ratios[1:])
    print(
        f"median ratios for {messages:,} messages on {os.cpu_count()} cores: "
        f"messages {medians['messages']:.2f} (the goal is {GOAL}), fields {medians['fields']:.2f}"
    )
    print(
        f"the daemon's private memory: {empty_bytes / MIB:.0f} MiB empty, {samples[0] / MIB:.0f} MiB "
        f"with the backlog, {max(samples) / MIB:.0f} MiB at most while it was read"
    )
    sys.exit(medians["messages"] < GOAL)


if __name__ == "__main__":
    main()
