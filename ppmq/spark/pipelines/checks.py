"""Finds all that would keep a pipeline from starting. Nothing here needs the daemon."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pyspark.sql import SparkSession, types

from ppmq.config.errors import ConfigError, did_you_mean
from ppmq.config.pipelines import PipelineSettings
from ppmq.config.settings import IN_MEMORY, Settings
from ppmq.protocol.errors import Error, quoted
from ppmq.spark.checkpoint import Checkpoint
from ppmq.spark.failures import SPARK_ERRORS, TableError, explain
from ppmq.spark.pipelines.definition import Definition, define
from ppmq.spark.pipelines.edits import check_checkpoint, check_table
from ppmq.spark.pipelines.plan import Plan

_CHECKPOINTS = "ppmq-pipelines"
UNFINISHED_RESET = "resetting"  # A checkpoint has a file of this name while a reset is under way.


@contextmanager
def naming(pipeline: PipelineSettings, kind: type[Error] = Error) -> Iterator[None]:
    """Turn what goes wrong into one line that names the pipeline."""
    prefix = f"pipeline {quoted(pipeline.name)}: "
    try:
        yield
    except SPARK_ERRORS as error:
        raise kind(prefix + explain(error)) from None
    except (TableError, OSError) as error:  # These may pass by themselves, so the config is not at fault.
        raise Error(f"{prefix}{error}") from None
    except Error as error:
        raise kind(f"{prefix}{error}") from None


def check_settings(settings: Settings, pipeline: PipelineSettings) -> None:
    """Find the faults that take no Spark to find. Raises ConfigError."""
    topics = {topic.name: topic for topic in settings.topics}
    with naming(pipeline, ConfigError):
        if pipeline.checkpoint is None and settings.data_path == IN_MEMORY:
            raise Error(f"DataPath is {IN_MEMORY}, so it needs a Checkpoint folder")
        for key, name in (("To.Topic", pipeline.to.topic), ("Rejects", pipeline.rejects_topic)):
            if name is not None and name not in topics and not settings.auto_create:
                hint = did_you_mean(name, topics) or "; define it under Topics"
                raise Error(f"{key}: there is no topic {quoted(name)}{hint}")
        target = topics.get(pipeline.to.topic or "")
        if target and pipeline.to.expires and not target.expire:
            raise Error(f"To.Expires: topic {quoted(target.name)} ignores it; give the topic `Expire: true`")
        table = pipeline.to.table
        if table and find_checkpoint(settings, pipeline).folder.is_relative_to(Path(table).resolve()):
            kind = "Delta" if pipeline.to.delta else "Parquet"
            raise Error(f"its checkpoint is inside the {kind} folder, where readers would see it")


def check_definition(
    spark: SparkSession, pipeline: PipelineSettings, checkpoint: Checkpoint | None
) -> tuple[Definition, types.StructType]:
    """Return the definition and the columns of its rows. Raises ConfigError for a fault of the config.

    With a checkpoint, it also refuses an edit that does not fit that, or the table.
    """
    with naming(pipeline, ConfigError):
        definition = define(spark, pipeline)
        plan = Plan(spark, definition)
        columns = plan.dry_rows().schema
        if checkpoint:
            if (checkpoint.folder / UNFINISHED_RESET).exists():
                raise Error("a reset of it was interrupted; run `ppmq pipeline reset` again")
            check_checkpoint(spark, definition, checkpoint)
            if pipeline.to.table:
                check_table(spark, definition, plan.layout(columns), checkpoint)
    return definition, columns


def find_checkpoint(settings: Settings, pipeline: PipelineSettings) -> Checkpoint:
    return Checkpoint(
        Path(pipeline.checkpoint or Path(settings.data_path, _CHECKPOINTS, pipeline.name)).resolve()
    )


@contextmanager
def locked(checkpoint: Checkpoint) -> Iterator[None]:
    folder = checkpoint.folder
    folder.mkdir(mode=0o750, parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"it is running already, or another pipeline has the checkpoint {folder}") from None
        checkpoint.discard_torn_entries()
        yield
