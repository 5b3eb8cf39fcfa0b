"""Starts Spark for ppmq's own commands, quietly and set up for small batches."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import pyspark
from pyspark.logger import PySparkLogger
from pyspark.sql import SparkSession

from ppmq.protocol.errors import Error
from ppmq.spark.failures import SPARK_ERRORS, explain
from ppmq.spark.packaging import is_local

PIPELINES_DATABASE = "pipelines"  # `ppmq sql` has the pipelines' tables under this name.
_PARTITIONS = "spark.sql.shuffle.partitions"
_SETTINGS = {
    "spark.sql.globalTempDatabase": PIPELINES_DATABASE,
    "spark.sql.warehouse.dir": f"file:{tempfile.gettempdir()}",  # Spark would make one, for nothing.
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
# These let an idle JVM give back the memory that its last batch took.
_HEAP_OPTIONS = (
    "-Xms32m -XX:MinHeapFreeRatio=10 -XX:MaxHeapFreeRatio=25 -XX:G1PeriodicGCInterval=10000 "
    "-XX:TrimNativeHeapInterval=10000"
)
# Spark tests each value for null and keeps within a batch's rows, so Arrow need not do so again.
_ARROW_OPTIONS = "-Darrow.enable_null_check_for_get=false -Darrow.enable_unsafe_memory_access=true"
_LOCAL_SETTINGS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.defaultJavaOptions": f"{_HEAP_OPTIONS} {_ARROW_OPTIONS}",
    # With isolation, each query has Python workers and generated classes of its own.
    "spark.sql.artifact.isolation.enabled": "false",
    # Without these, a Python worker returns each page's buffers to the kernel, and faults them in again.
    "spark.executorEnv.MALLOC_MMAP_THRESHOLD_": str(8 << 20),
    "spark.executorEnv.MALLOC_TRIM_THRESHOLD_": str(16 << 20),
    "spark.executorEnv.ARROW_DEFAULT_MEMORY_POOL": "system",
}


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
    settings = _SETTINGS | _LOCAL_SETTINGS if is_local(master) else _SETTINGS
    builder = SparkSession.Builder().master(master).appName("ppmq").config(map=dict(settings))
    with _lean_home() if is_local(master) and "SPARK_HOME" not in os.environ else nullcontext():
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
def temporary_spark() -> Iterator[SparkSession]:
    """Start Spark on this host for a command that leaves no file behind."""
    with tempfile.TemporaryDirectory() as folder, running_spark(None, Path(folder, "spark.log")) as spark:
        yield spark


def new_spark_session(spark: SparkSession) -> SparkSession:
    """Return one with settings and views of its own."""
    new, context = spark.newSession(), spark.sparkContext
    if not context.getConf().contains(_PARTITIONS):  # Each of the default 200 would have its state files.
        new.conf.set(_PARTITIONS, context.defaultParallelism)
    return new


@contextmanager
def _lean_home() -> Iterator[None]:
    """Give Spark a home without its zipped copy of PySpark, so that workers import the installed one.

    From the zip, every worker compiles PySpark anew, which takes most of a second and memory that stays.
    """
    with tempfile.TemporaryDirectory(prefix="ppmq-spark-") as home:
        for name in ("bin", "jars", "conf"):
            Path(home, name).symlink_to(Path(pyspark.__path__[0], name))
        driver_python = os.environ["PYSPARK_DRIVER_PYTHON"]
        # If the JVM can run that, it keeps two processes to look for data sources that other packages bring.
        os.environ.update(SPARK_HOME=home, PYSPARK_DRIVER_PYTHON=os.path.join(home, "no-python"))
        try:
            yield
        finally:
            del os.environ["SPARK_HOME"]
            os.environ["PYSPARK_DRIVER_PYTHON"] = driver_python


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
