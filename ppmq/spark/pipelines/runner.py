"""Checks and runs the pipelines of a config, each on a thread of its own."""

import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from pyspark.sql import SparkSession

from ppmq.client.endpoint import Endpoint
from ppmq.config.errors import ConfigError
from ppmq.config.pipelines import PipelineSettings
from ppmq.config.settings import Settings
from ppmq.protocol.errors import Error, quoted
from ppmq.spark.checkpoint import Checkpoint
from ppmq.spark.connector.log import LogReader
from ppmq.spark.daemon import DaemonClient
from ppmq.spark.failures import warn
from ppmq.spark.launch import running_spark, temporary_spark
from ppmq.spark.pipelines.checks import check_definition, check_settings, find_checkpoint, locked, naming
from ppmq.spark.pipelines.destination import recover_table
from ppmq.spark.pipelines.health import place_of, reporting
from ppmq.spark.pipelines.pipeline import Pipeline
from ppmq.spark.pipelines.progress import Progress, Stats, showing_progress

_SHOW_EVERY_S = 1.0
_FIRST_RETRY_S, _LONGEST_RETRY_S = 10.0, 300.0

_Events = SimpleQueue[signal.Signals | None]  # None says that a pipeline's state has changed.


def check(settings: Settings, pipelines: Sequence[PipelineSettings]) -> dict[str, dict[str, str]]:
    """Return the columns that each pipeline would write, and their types. Raises ConfigError."""
    for pipeline in pipelines:
        check_settings(settings, pipeline)
    described = {}
    with temporary_spark() as spark:
        for pipeline in pipelines:
            _, columns = check_definition(spark, pipeline, _if_readable(find_checkpoint(settings, pipeline)))
            described[pipeline.name] = {each.name: each.dataType.simpleString().upper() for each in columns}
    return described


def run(
    settings: Settings,
    pipelines: Sequence[PipelineSettings],
    endpoint: Endpoint,
    *,
    once: bool,
    master: str | None = None,
    skip_lost: bool = False,
) -> None:
    """Return once they have caught up, or on SIGTERM. Raises Error if any has failed by then, or all have."""
    daemon = DaemonClient(endpoint)
    jobs = [
        _Job(
            settings, Stats(each), LogReader(daemon.another(), not skip_lost), find_checkpoint(settings, each)
        )
        for each in pipelines
    ]
    with ExitStack() as stack:
        # What fails at once does so before the wait for Spark.
        if owned := [job for job in jobs if job.claim(stack)]:
            stack.enter_context(reporting(daemon.impatient(), [job.stats for job in owned]))
            log = owned[0].checkpoint.folder / "spark.log"
            progress = stack.enter_context(showing_progress(once=once))
            _follow(stack.enter_context(running_spark(master, log)), jobs, progress, once=once)
    if errors := [job.error for job in jobs if job.error]:
        if all(isinstance(error, ConfigError) for error in errors):
            raise ConfigError("\n".join(map(str, errors)))
        raise Error("\n".join([*map(str, errors), *([f"Spark's log is {log}"] if owned else [])]))


@dataclass
class _Job:
    """Runs a pipeline, and runs it again after a failure for as long as the process lasts."""

    settings: Settings
    stats: Stats
    log: LogReader
    checkpoint: Checkpoint
    error: Error | None = None  # This is set for as long as the pipeline is failing.

    def claim(self, stack: ExitStack) -> bool:
        pipeline = self.stats.settings
        try:
            check_settings(self.settings, pipeline)
            with naming(pipeline), self.log.daemon.impatient() as daemon:
                for topic in pipeline.sources:
                    daemon.cursor(topic, pipeline.name)
                stack.enter_context(locked(self.checkpoint))
            self.stats.place = place_of(self.checkpoint)
        except Error as error:
            self._fail(error)
        return self.error is None

    def run(self, spark: SparkSession, stop: threading.Event, events: _Events, once: bool) -> None:
        pipeline, wait_s = self.stats.settings, _FIRST_RETRY_S

        def on_progress() -> None:
            nonlocal wait_s
            self.error, self.stats.state, wait_s = None, "running", _FIRST_RETRY_S

        while True:
            try:
                with naming(pipeline):
                    self.stats.written += recover_table(self.log.daemon, self.checkpoint)
                definition, _ = check_definition(spark, pipeline, self.checkpoint)
                with naming(pipeline), self.log.daemon:
                    running = Pipeline(
                        spark, self.settings, definition, self.log, self.checkpoint, self.stats
                    )
                    if not running.run(stop, on_progress, once=once) and once:
                        raise Error("it was stopped before it had caught up")
                self.stats.state = "failed" if self.error else "stopped"
            except Error as error:
                self._fail(error)
            except Exception as error:  # A fault of ours must not pass for a clean end either.
                self._fail(Error(f"pipeline {quoted(pipeline.name)}: {type(error).__name__}: {error}"))
            events.put(None)
            if once or isinstance(self.error, ConfigError) or stop.wait(wait_s):
                return
            wait_s = min(2 * wait_s, _LONGEST_RETRY_S)

    def _fail(self, error: Error) -> None:
        self.error = error
        self.stats.fail(str(error).removeprefix(f"pipeline {quoted(self.stats.settings.name)}: "))


def _follow(spark: SparkSession, jobs: Sequence[_Job], progress: Progress, *, once: bool) -> None:
    """Run them until a signal comes, or until none is left that has not ended or failed."""
    events: _Events = SimpleQueue()
    stop, stats = threading.Event(), [job.stats for job in jobs]
    threads = [
        threading.Thread(target=job.run, args=(spark, stop, events, once)) for job in jobs if not job.error
    ]
    told: dict[str, str] = {}
    event = None
    with _signals_to(events):
        for thread in threads:
            thread.start()
        try:
            while event is None and any(each.state in ("starting", "running") for each in stats):
                for job in jobs:
                    name, error = job.stats.settings.name, str(job.error or "")
                    if not once and error and told.get(name) != error:
                        warn(error)
                    told[name] = error
                progress.show(stats)
                try:
                    event = events.get(timeout=_SHOW_EVERY_S)
                except Empty:
                    continue
        finally:
            stop.set()
            for thread in threads:
                thread.join()
    if event is signal.SIGINT:
        raise KeyboardInterrupt
    progress.show(stats, last=True)


def _if_readable(checkpoint: Checkpoint) -> Checkpoint | None:
    try:
        os.listdir(checkpoint.folder)
    except PermissionError:
        warn(f"you may not read {checkpoint.folder}, so an edit that does not fit it is not found")
        return None
    except OSError:
        pass
    return checkpoint


@contextmanager
def _signals_to(events: _Events) -> Iterator[None]:
    causes = (signal.SIGINT, signal.SIGTERM)
    handlers = {
        cause: signal.signal(cause, lambda number, _: events.put(signal.Signals(number))) for cause in causes
    }
    try:
        yield
    finally:
        for cause, handler in handlers.items():
            signal.signal(cause, handler)
