"""Tells the user what went wrong, such as the one sentence that matters in a Spark exception."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark.errors import AnalysisException, PySparkException

from ppmq.protocol.errors import Error

# py4j lets a refused connection to its JVM through as it is. One to the daemon is an Error of ours.
SPARK_ERRORS = (PySparkException, Py4JError, ConnectionRefusedError)

# This finds an error of ours at the end of a traceback from a Python worker.
_OURS = re.compile(r"^ppmq\.[\w.]+: (.+)$", re.MULTILINE)
# This finds what follows a traceback's last frame. If py4j raised that, Java's exception is on the next line.
_RAISED = re.compile(r'^  File ".*\n(?:    .*\n)*(?:py4j\..*\n: )?(\S.*)', re.MULTILINE)
_LACKING = re.compile(r"No module named '(pyarrow|msgspec)")
_CLASSIFIED = re.compile(r"\[([A-Z][A-Z_0-9.]+)\] (?=(.+))")  # Error classes nest, also within a line.
_WRAPPERS = (
    "STREAM_FAILED",
    "FOREACH_BATCH_USER_FUNCTION_ERROR",
    "TASK_WRITE_FAILED",
    "PYTHON_",
    "WRITING_JOB",
)
_LONGEST = 600

_ADVICE = {
    "STREAMING_OUTPUT_MODE.UNSUPPORTED_OPERATION": (
        "With `Emit: final`, which a table implies, set a Watermark and group by a window on its column"
    ),
    "STATE_STORE_": "The SQL no longer fits its stored state: undo the change, or use `ppmq pipeline reset`",
    "CAST_": "Use the try_ form, such as try_cast, and run it again",
}


class TableError(Error):
    """A table cannot be read or written. That may pass without an edit of the config."""


def warn(text: str) -> None:
    print(f"ppmq: {text}", file=sys.stderr, flush=True)


@contextmanager
def attributed_to(key: str) -> Iterator[None]:
    """Report a Spark error as a fault of this setting."""
    try:
        yield
    except SPARK_ERRORS as error:
        raise Error(f"{key}: {explain(error)}") from None


def explain(error: BaseException) -> str:
    if isinstance(error, ConnectionRefusedError):
        return "Spark's Java process has ended; it may have been killed for want of memory"
    text = str(error)
    if ours := _OURS.findall(text):
        return str(ours[-1])
    if lacking := _LACKING.search(text):
        return f"an executor's Python lacks {lacking[1]}: run `pip install pyarrow msgspec` on each worker"
    for name, sentence in _CLASSIFIED.findall(text):
        if not name.startswith(_WRAPPERS):
            advice = next((advice for start, advice in _ADVICE.items() if name.startswith(start)), None)
            sentence = _tidied(sentence)
            return f"{sentence.rstrip('.')}. {advice}" if advice else sentence
    if raised := _RAISED.findall(text):
        return _tidied(raised[-1])
    text = text.rpartition("terminated with exception: ")[2]
    if isinstance(error, Py4JJavaError):
        text = str(error.java_exception)
    elif isinstance(error, AnalysisException):
        text = text.partition(";")[0]
    return _tidied(text.strip().partition("\n")[0])


def _tidied(sentence: str) -> str:
    sentence = re.sub(r" ?SQLSTATE: \w+", "", sentence).rstrip("; ")[:_LONGEST]
    return sentence if sentence.isprintable() else ascii(sentence)  # It may quote a payload.
