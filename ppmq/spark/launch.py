"""Starts Spark for ppmq's own commands, quietly and set up for small batches."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pyspark.logger import PySparkLogger
from pyspark.sql import SparkSession

from ppmq.protocol.errors import Error
from ppmq.spark.failures import SPARK_ERRORS, explain
from ppmq.spark.packaging import is_local

_SETTINGS = {
    "spark.log.level": "ERROR",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.variable.substitute": "false",  # A ${...} in a pipeline's SQL stays text.
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",  # The default, INT96, has no time zone.
    "spark.sql.streaming.noDataProgressEventInterval": "1h",
    "spark.sql.streaming.offsetLog.formatVersion": "1",  # Checkpoint.source_ends reads this version.
    # With version 2, the files of a task that is killed as it commits would stay in the batch.
    "spark.hadoop.mapreduce.fileoutputcommitter.algorithm.version": "1",
    # These write no checksum files, which a crash between the two writes would leave at odds with the data.
    "spark.hadoop.fs.file.impl": "org.apache.hadoop.fs.RawLocalFileSystem",
    "spark.hadoop.fs.AbstractFileSystem.file.impl": "org.apache.hadoop.fs.local.RawLocalFs",
}
_LOOPBACK = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}


@contextmanager
def running_spark(master: str | None, log: Path) -> Iterator[SparkSession]:
    """Start Spark, on this host's cores if there is no master. All that it prints goes to the log."""
    master = master or "local[*]"
    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        PySparkLogger.getLogger(name).disabled = True
    logging.getLogger("py4j").addHandler(logging.NullHandler())
    logging.getLogger().addHandler(logging.NullHandler())  # py4j also logs to the root.
    os.environ.setdefault("PYSPARK_DRIVER_PYTHON", sys.executable)
    if is_local(master):
        os.environ["PYSPARK_PYTHON"] = sys.executable
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    else:
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    settings = _SETTINGS | _LOOPBACK if is_local(master) else _SETTINGS
    builder = SparkSession.Builder().master(master).appName("ppmq").config(map=dict(settings))
    try:
        with _output_to(log):
            spark = builder.getOrCreate()
    except SPARK_ERRORS as error:
        raise Error(f"Spark did not start: {explain(error)} (its log is {log})") from None
    # If the JVM dies, this server would print a traceback above our own account of it.
    spark.sparkContext._accumulatorServer.handle_error = lambda *_: None  # type: ignore[method-assign]
    try:
        yield spark
    finally:
        with suppress(*SPARK_ERRORS, OSError):  # The JVM may be what failed.
            spark.stop()


@contextmanager
def _output_to(log: Path) -> Iterator[None]:
    """The JVM and its Python workers inherit these descriptors, and keep them once we have ours back."""
    with suppress(FileNotFoundError):  # A restart must not wipe the account of what failed.
        log.replace(log.with_suffix(".previous.log"))
    sys.stdout.flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        with log.open("wb") as file:
            for descriptor in saved:
                os.dup2(file.fileno(), descriptor)
        yield
    finally:
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)
