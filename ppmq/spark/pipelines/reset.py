"""Starts a pipeline afresh, from an offset or a time."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from ppmq.client.endpoint import Endpoint
from ppmq.config.pipelines import PipelineSettings
from ppmq.config.settings import Settings
from ppmq.protocol.errors import Error, Refused, quoted
from ppmq.spark.checkpoint import Checkpoint, replace_durably, sync_path
from ppmq.spark.connector.log import LogReader
from ppmq.spark.connector.writer import query_producer
from ppmq.spark.daemon import DaemonClient, Extent
from ppmq.spark.launch import temporary_spark
from ppmq.spark.parsing.times import find_zone, unix_us
from ppmq.spark.pipelines import health
from ppmq.spark.pipelines.checks import UNFINISHED_RESET, check_settings, find_checkpoint, locked, naming
from ppmq.spark.pipelines.cursors import Cursors, rejects_producer
from ppmq.spark.pipelines.definition import define, stored_definition
from ppmq.spark.pipelines.destination import open_sink
from ppmq.spark.pipelines.offsets import stored_offset
from ppmq.spark.pipelines.progress import Stats

# A Checkpoint folder may hold files of the user's too. Without `metadata`, Spark makes a new query id.
_SPARKS_ENTRIES = ("metadata", "offsets", "commits", "state", "sources")
_OUR_ENTRIES = ("staging", "tables", "parquet.json", "delta.unsynced", "activity.json", "definition.json")

Target = Literal["earliest", "latest"] | int | datetime


@dataclass(frozen=True)
class Move:
    """A cursor that has let go of all up to `done` is to have let go of all up to `after` instead."""

    topic: str
    extent: Extent
    done: int
    after: int

    def __str__(self) -> str:
        low, high = sorted((self.done, self.after))
        span = f"{high - low:,} message{'' if high - low == 1 else 's'} (offsets {low + 1} to {high})"
        effect = f"repeats {span}" if self.after < self.done else f"skips {span}"
        line = f"{self.topic}: it goes on from offset {self.after + 1}, and "
        line += effect if high > low else "neither repeats nor skips a message"
        if self.after == self.extent.first - 1 > 0:
            line += f"; the topic no longer holds those before offset {self.extent.first}"
        return line


def reset(
    settings: Settings,
    pipeline: PipelineSettings,
    endpoint: Endpoint,
    target: Target,
    confirm: Callable[[list[str]], None],
) -> None:
    """`confirm` is told what will happen, and raises to prevent it."""
    check_settings(settings, pipeline)
    checkpoint = find_checkpoint(settings, pipeline)
    marker = checkpoint.folder / UNFINISHED_RESET
    with naming(pipeline), DaemonClient(endpoint).impatient() as daemon, locked(checkpoint):
        if health.runs_elsewhere(daemon, pipeline, checkpoint):
            raise Error("it is running on another host, or with another Checkpoint; stop it first")
        if not marker.exists():
            _finish_decided_batch(settings, pipeline, daemon, checkpoint)
        moves = [_plan_move(daemon, pipeline, topic, target) for topic in pipeline.sources]
        for move in moves:
            if move.after < move.done:
                _rewind(daemon, pipeline, move, dry_run=True)
        confirm([*map(str, moves), *_consequences(pipeline, checkpoint, moves)])
        replace_durably(marker, b"")
        for move in moves:
            if move.after < move.done:
                _rewind(daemon, pipeline, move, dry_run=False)
            else:
                daemon.advance(move.topic, pipeline.name, move.extent.epoch, move.after)
        _forget(daemon, checkpoint, moves)
        marker.unlink()
        sync_path(checkpoint.folder)
        health.report(daemon, Stats(pipeline, state="stopped"))


def _finish_decided_batch(
    settings: Settings, pipeline: PipelineSettings, daemon: DaemonClient, checkpoint: Checkpoint
) -> None:
    """A kill may have come after the batch's rows were written, or between two of its files."""
    if (batch := checkpoint.last_batch("offsets")) is None:
        return
    if (definition := stored_definition(checkpoint)) is None:
        with temporary_spark() as spark:
            definition = define(spark, pipeline)
    sink = open_sink(definition, daemon, checkpoint)
    sink.recover()
    last = batch if sink.is_decided(batch) else checkpoint.last_batch("commits")
    if last is not None:
        end = stored_offset(checkpoint, last, definition.settings.sources)
        end.topics = {topic: each for topic, each in end.topics.items() if topic in pipeline.sources}
        Cursors(LogReader(daemon, fail_on_loss=False), definition, checkpoint, settings).advance(end)


def _plan_move(daemon: DaemonClient, pipeline: PipelineSettings, topic: str, target: Target) -> Move:
    _, done = daemon.cursor(topic, pipeline.name)
    extent = daemon.extent(topic)
    if isinstance(target, datetime):
        first = daemon.offset_at(topic, extent, _time_ns(target, pipeline.time_zone))
    elif isinstance(target, int):
        if len(pipeline.sources) > 1:
            raise Error("it reads several topics, each with offsets of its own; give a time")
        if not extent.first <= (first := target) <= extent.offset + 1:
            raise Error(
                f"topic {quoted(topic)} can be read from an offset of {extent.first} to {extent.offset + 1}, "
                f"not from {target}"
            )
    else:
        first = extent.first if target == "earliest" else extent.offset + 1
    return Move(topic, extent, done, first - 1)


def _time_ns(time: datetime, zone: str) -> int:
    try:
        zoned = time if time.tzinfo else time.replace(tzinfo=find_zone(zone))
    except ValueError:
        raise Error(
            f"give the time with its offset from UTC, as Python does not know {quoted(zone)}"
        ) from None
    return unix_us(zoned) * 1000


def _rewind(daemon: DaemonClient, pipeline: PipelineSettings, move: Move, *, dry_run: bool) -> None:
    fields = {"topic": move.topic, "cursor": pipeline.name, "epoch": move.extent.epoch, "offset": move.after}
    daemon.ask("REWIND", **fields, dry_run=dry_run)


def _consequences(pipeline: PipelineSettings, checkpoint: Checkpoint, moves: list[Move]) -> list[str]:
    lines = []
    if (checkpoint.folder / "state").exists():
        lines.append("Its aggregates and open windows start from nothing.")
    if any(move.after < move.done for move in moves):
        where = pipeline.to.table or f"topic {pipeline.to.topic}"
        lines.append(f"Nothing is removed from {where}, so a row that is there already will be there twice.")
    return lines


def _forget(daemon: DaemonClient, checkpoint: Checkpoint, moves: list[Move]) -> None:
    with suppress(FileNotFoundError, Refused):  # A producer that stays behind costs only a key.
        rejects = (rejects_producer(checkpoint, move.extent.epoch) for move in moves)
        for name in (query_producer(checkpoint.query_id()), *rejects):
            if daemon.ask("PRODUCER", producer=name)["sequence"]:
                daemon.ask("DELETE", producer=name)
    for name in (*_SPARKS_ENTRIES, *_OUR_ENTRIES):
        path = checkpoint.folder / name
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
    sync_path(checkpoint.folder)
