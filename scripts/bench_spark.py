"""Measures how fast a pipeline moves messages to Parquet, and how much memory an idle one takes.

    .venv/bin/python scripts/bench_spark.py race [--messages N] [--rounds N] [messages] [fields] [rejects]
    .venv/bin/python scripts/bench_spark.py idle

Each exits with 1 if it misses its goal.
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
from contextlib import contextmanager, suppress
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
from ppmq.spark.connector.log import LogReader
from ppmq.spark.daemon import DaemonClient
from ppmq.spark.launch import running_spark
from ppmq.spark.pipelines.checks import locked
from ppmq.spark.pipelines.definition import define
from ppmq.spark.pipelines.pipeline import Pipeline
from ppmq.spark.pipelines.progress import Stats

GOAL = 0.7
IDLE_GOAL_MIB = 800
SCHEMA = "n BIGINT, ip STRING, path STRING, status INT, bytes INT"
RACES = {
    "messages": {"Sql": "SELECT * FROM messages"},
    "fields": {"Schema": SCHEMA, "Sql": "SELECT n, ip, path, status, bytes FROM messages"},
}
RACES["rejects"] = RACES["fields"] | {"Rejects": "drop"}
MIB = 1 << 20


def rows(numbers: range) -> Iterator[str]:
    for n in numbers:
        yield (
            f'{{"n":{n},"ip":"10.{n % 7}.{n % 251}.{n % 241}","path":"/shop/item/{n * 7919 % 100_003}.html",'
            f'"status":{404 if n % 17 == 0 else 200},"bytes":{n * 31 % 50_000}}}'
        )


@contextmanager
def daemon(folder: Path, pipelines: list[dict[str, object]]) -> Iterator[tuple[Settings, int]]:
    settings = {
        "ServerSocket": str(folder / "mq.sock"),
        "DataPath": str(folder / "data"),
        "Topics": [{"Name": "t"}, {"Name": "out"}],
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
    checkpoint = Checkpoint(work / "checkpoint")
    with DaemonClient(ppmq.Endpoint(settings.server_socket)) as client, locked(checkpoint):
        pipeline = Pipeline(
            spark, settings, define(spark, entry), LogReader(client), checkpoint, Stats(entry)
        )
        pipeline.run(threading.Event(), lambda: None, once=True)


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


def process_tree(pid: int) -> Iterator[int]:
    yield pid
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # The thread has ended.
            for child in path.read_text().split():
                yield from process_tree(int(child))


def memory_mib(pid: int, kind: str) -> float:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{kind}:")) / 1024


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("races", nargs=-1, type=click.Choice(list(RACES)))
@click.option("--messages", type=click.IntRange(1), default=2_000_000, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
def race(races: tuple[str, ...], messages: int, rounds: int) -> None:
    """Race a pipeline against Spark's own JSON file source, on the same rows.

    In `messages`, the rows are the messages with all of their columns. In `fields`, they are what a Schema
    parses out of each payload, and the files hold only the bare payloads. `rejects` is the same for a
    pipeline that has to count its malformed rows.

    All are streaming queries in one session, timed from planning to their end, after a warm-up. The
    pipeline's time includes its syncs, which Spark's own sink does not make.
    """
    races = races or tuple(RACES)
    # Each run has a pipeline of its own, and so a cursor that holds the whole log.
    pipelines = [
        {"Name": f"{race}{run}", "From": "t", "To": {"Parquet": "work/table"}, **RACES[race]}
        for race in races
        for run in range(rounds + 1)
    ]
    with tempfile.TemporaryDirectory() as name, daemon(folder := Path(name), pipelines) as (settings, pid):
        with ppmq.connect(settings.server_socket) as mq:
            mq.stats()
            empty_bytes = private_bytes(pid)
            mq.publish_many("t", rows(range(messages)))
        medians, work = {}, folder / "work"
        with running_spark(None, folder / "spark.log") as spark, watching_memory(pid) as samples:
            ppmq.spark.register(spark)
            topic = spark.read.format("ppmq").options(socket=settings.server_socket, topic="t").load()
            for race in races:
                if race == "messages":
                    topic.write.json(str(folder / race))
                else:
                    topic.select("value").write.text(str(folder / race))
                schema, column = (topic.schema, "offset") if race == "messages" else (SCHEMA, "n")
                ratios = []
                for run in range(rounds + 1):
                    theirs = rate(partial(from_files, spark, folder / race, schema), work, column, messages)
                    ours = rate(partial(from_topic, spark, settings, f"{race}{run}"), work, column, messages)
                    ratios.append(ours / theirs)
                    title = f"{race}, round {run}" if run else f"{race}, warm-up"
                    print(f"{title}: pipeline {ours:,.0f} rows/s, JSON files {theirs:,.0f}", flush=True)
                medians[race] = statistics.median(ratios[1:])
    shown = ", ".join(f"{race} {ratio:.2f}" for race, ratio in medians.items())
    print(f"median ratios for {messages:,} messages on {os.cpu_count()} cores: {shown} (the goal is {GOAL})")
    print(
        f"the daemon's private memory: {empty_bytes / MIB:.0f} MiB empty, {samples[0] / MIB:.0f} MiB "
        f"with the backlog, {max(samples) / MIB:.0f} MiB at most while it was read"
    )
    sys.exit(min(medians.values()) < GOAL)


@main.command()
@click.option("--messages", type=click.IntRange(1), default=100_000, show_default=True)
@click.option("--wait", "wait_s", type=click.IntRange(0), default=30, show_default=True)
def idle(messages: int, wait_s: int) -> None:
    """Add up the memory of a pipeline's processes, some seconds after it has aggregated its messages."""
    sql = "SELECT status, count(*) AS hits FROM messages GROUP BY status, window(timestamp, '1 minute')"
    entry = {"Name": "p", "From": "t", "Schema": SCHEMA, "Sql": sql, "To": {"Topic": "out"}}
    entry["Watermark"] = {"Column": "timestamp", "Delay": "1m"}
    with tempfile.TemporaryDirectory() as name, daemon(folder := Path(name), [entry]) as (settings, _):
        command = [sys.executable, "-m", "ppmq", "pipeline", "run", "--config", folder / "ppmq.yaml"]
        with ppmq.connect(settings.server_socket) as mq, subprocess.Popen(command) as run:
            try:
                mq.publish_many("t", rows(range(messages)))
                while mq.request("STATS")["topics"]["t"]["cursors"]["p"]["lag"]:
                    if run.poll() is not None:
                        raise click.ClickException("the pipeline has ended")
                    time.sleep(0.2)
                time.sleep(wait_s)
                # A process that has ended, and is not yet reaped, has no command line.
                pids = [pid for pid in process_tree(run.pid) if Path(f"/proc/{pid}/cmdline").read_bytes()]
                resident, shares = ([memory_mib(pid, kind) for pid in pids] for kind in ("Rss", "Pss"))
                for pid, mib in zip(pids, resident, strict=True):
                    words = Path(f"/proc/{pid}/cmdline").read_text().rstrip("\0").split("\0")
                    print(f"{mib:5.0f} MiB  {Path(words[0]).name} {Path(words[-1]).name}")
            finally:
                run.terminate()
    print(
        f"{len(pids)} processes: {sum(shares):.0f} MiB (the goal is {IDLE_GOAL_MIB}), "
        f"or {sum(resident):.0f} MiB if a shared page counts for each process that has it"
    )
    sys.exit(sum(shares) >= IDLE_GOAL_MIB)


if __name__ == "__main__":
    main()
