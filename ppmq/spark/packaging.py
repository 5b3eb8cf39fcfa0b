"""Registers a format so that Spark's Python processes can import it, wherever they run."""

import os
import sys
import tempfile
import zipfile
from importlib.resources import files
from pathlib import Path

from pyspark.sql import SparkSession
from pyspark.sql.datasource import DataSource

_ARCHIVE = "ppmq-shipped.zip"
# pyarrow and msgspec are compiled, so executors bring their own.
_PURE_PYTHON = ("ppmq", "durationpy", "yaml")


def install(spark: SparkSession, format: type[DataSource]) -> None:
    # Spark looks a Python format up in the thread's active session, whichever one it is asked through.
    spark._jsparkSession.setActiveSession(spark._jsparkSession)
    context = spark.sparkContext
    chosen_python = context.pythonExec
    if is_local(context.master) and "PYSPARK_PYTHON" not in os.environ:
        # Spark would take the PATH's python3, which lacks the packages of a venv that is not activated.
        context.pythonExec = sys.executable
    try:
        if not is_local(context.master) or context.pythonExec != sys.executable:
            _ship(spark)
        spark.dataSource.register(format)
    finally:
        context.pythonExec = chosen_python


def is_local(master: str | None) -> bool:
    return master is None or master.partition("[")[0] == "local"


def _ship(spark: SparkSession) -> None:
    context = spark.sparkContext
    if any(name.endswith(_ARCHIVE) for name in context.listFiles):
        return
    # Executors fetch it whenever they start, so it lives in the folder that Spark removes when it stops.
    assert context._temp_dir is not None
    archive = Path(tempfile.mkdtemp(dir=context._temp_dir)) / _ARCHIVE
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as zipped:
        for package in _PURE_PYTHON:
            root = Path(str(files(package)))
            for module in root.rglob("*.py"):
                zipped.write(module, module.relative_to(root.parent))
    context.addPyFile(str(archive))
