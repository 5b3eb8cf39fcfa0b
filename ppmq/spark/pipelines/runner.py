"""Checks and runs the pipelines of a config."""

import fcntl
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue

from pyspark.sql import SparkSession

from ppmq.client.endpoint import Endpoint
from ppmq.config.errors import ConfigError, did_you_mean
from ppmq.config.pipelines import PipelineSettings
from ppmq.config.settings import IN_MEMORY, Settings
from ppmq.protocol.errors import Error, quoted
from ppmq.spark.checkpoint import Checkpoint
from ppmq.spark.failures import SPARK_ERRORS, explain
from ppmq.spark.launch import running_spark
from ppmq.spark.link import Link
from ppmq.spark.pipelines.pipeline import Pipeline, Report
from ppmq.spark.pipelines.plan import Plan
from ppmq.spark.pipelines.progress import Progress, showing_progress

_CHECKPOINTS = "ppmq-pipelines"
_LOOK_EVERY_S = 1.0  # for a JVM that has died, and so reports nothing

_Events = SimpleQueue[tuple[Pipeline, Report] | signal.Signals]


def check(settings: Settings, pipelines: Sequence[PipelineSettings]) -> dict[str, dict[str, str]]:
    """The columns that each pipeline would write, and their types. Raises ConfigError. Needs no daemon."""
    _check_settings(settings, pipelines)
    with tempfile.TemporaryDirectory() as folder, running_spark(None, Path(folder, "spark.log")) as spark:
        return {pipeline.name: describe(spark, pipeline) for pipeline in pipelines}


def describe(spark: SparkSession, pipeline: PipelineSettings) -> dict[str, str]:
    """Raises ConfigError if the pipeline could not start."""
    with _blaming(pipeline.name, ConfigError):
        columns = Plan(spark, pipeline).check()
    return {column.name: column.dataType.simpleString().upper() for column in columns}


def run(
    settings: Settings,
    pipelines: Sequence[PipelineSettings],
    endpoint: Endpoint,
    *,
    once: bool,
    master: str | None = None,
    skip_lost: bool = False,
) -> None:
    """Return once they have caught up, or on SIGTERM. Raises Error if one fails."""
    _check_settings(settings, pipelines)
    with ExitStack() as stack:
        link = stack.enter_context(Link(endpoint))
        checkpoints = []
        for pipeline in pipelines:  # what fails at once does so before the wait for Spark
            with _blaming(pipeline.name), link.impatient() as impatient:
                impatient.cursor(pipeline.source, pipeline.name)
                checkpoints.append(stack.enter_context(_locked(_checkpoint_folder(settings, pipeline))))
        log = checkpoints[0].folder / "spark.log"
        progress = stack.enter_context(showing_progress(once=once))
        spark = stack.enter_context(running_spark(master, log))
        running = []
        for pipeline, checkpoint in zip(pipelines, checkpoints, strict=True):
            describe(spark, pipeline)
            with _blaming(pipeline.name):
                running.append(Pipeline(spark, settings, pipeline, link, checkpoint, skip_lost=skip_lost))
        if failures := follow(running, progress, once=once):
            raise Error("\n".join([*failures, f"Spark's log is {log}"]))


def follow(pipelines: Sequence[Pipeline], progress: Progress, *, once: bool) -> list[str]:
    """Start them, and return what failed. With `once`, a failure leaves the others to finish."""
    events: _Events = SimpleQueue()
    active: list[Pipeline] = []
    failures: list[str] = []
    stats = [pipeline.stats for pipeline in pipelines]

    @contextmanager
    def attempt(pipeline: Pipeline) -> Iterator[None]:
        try:
            with _blaming(pipeline.name):
                yield
        except Error as error:
            failures.append(str(error))
            if pipeline in active:
                active.remove(pipeline)

    with _signals_to(events), ExitStack() as queries:
        for pipeline in pipelines:
            with attempt(pipeline):
                pipeline.start(partial(_post, events, pipeline), once=once)
                queries.callback(_stop, pipeline)
                active.append(pipeline)
        while active and (once or not failures):
            try:
                event = events.get(timeout=_LOOK_EVERY_S)
            except Empty:
                with attempt(active[0]):
                    active[0].query.exception()
                progress.show(stats)
                continue
            if event is signal.SIGINT:
                raise KeyboardInterrupt
            if isinstance(event, signal.Signals):
                failures += ["stopped before it had caught up"] if once else []
                break
            pipeline, report = event
            if pipeline in active:
                with attempt(pipeline):
                    if report is not None:
                        pipeline.account(report)
                    else:
                        pipeline.query.awaitTermination()  # raises what ended it
                        active.remove(pipeline)
                progress.show(stats)
    progress.show(stats, last=True)
    return failures


def _post(events: _Events, pipeline: Pipeline, report: Report) -> None:
    events.put((pipeline, report))


def _stop(pipeline: Pipeline) -> None:
    with suppress(*SPARK_ERRORS, OSError):  # the JVM may be what failed
        pipeline.query.stop()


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


@contextmanager
def _blaming(name: str, kind: type[Error] = Error) -> Iterator[None]:
    try:
        yield
    except SPARK_ERRORS as error:
        raise kind(f"pipeline {quoted(name)}: {explain(error)}") from None
    except (Error, OSError) as error:
        raise kind(f"pipeline {quoted(name)}: {error}") from None


def _check_settings(settings: Settings, pipelines: Sequence[PipelineSettings]) -> None:
    topics = {topic.name: topic for topic in settings.topics}
    for pipeline in pipelines:
        with _blaming(pipeline.name, ConfigError):
            if pipeline.checkpoint is None and settings.data_path == IN_MEMORY:
                raise Error(f"DataPath is {IN_MEMORY}, so it needs a Checkpoint folder")
            for key, name in (("To.Topic", pipeline.to.topic), ("Rejects", pipeline.rejects_topic)):
                if name is not None and name not in topics and not settings.auto_create:
                    hint = did_you_mean(name, topics) or "; define it under Topics"
                    raise Error(f"{key}: there is no topic {quoted(name)}{hint}")
            target = topics.get(pipeline.to.topic or "")
            if target and pipeline.to.expires and not target.expire:
                raise Error(
                    f"To.Expires: topic {quoted(target.name)} ignores it; give the topic `Expire: true`"
                )
            table = pipeline.to.parquet
            if table and _checkpoint_folder(settings, pipeline).is_relative_to(Path(table).resolve()):
                raise Error("its checkpoint is inside the Parquet folder, where readers would see it")


def _checkpoint_folder(settings: Settings, pipeline: PipelineSettings) -> Path:
    return Path(pipeline.checkpoint or Path(settings.data_path, _CHECKPOINTS, pipeline.name)).resolve()


@contextmanager
def _locked(folder: Path) -> Iterator[Checkpoint]:
    folder.mkdir(mode=0o750, parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"it is running already, or another pipeline has the checkpoint {folder}") from None
        yield Checkpoint(folder)
