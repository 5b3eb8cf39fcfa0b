"""Sample messages, from a file's lines or from a topic."""

import time
from base64 import b64encode
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ppmq.protocol.errors import Error
from ppmq.protocol.times import format_instant
from ppmq.spark.columns import Stored, payload_texts
from ppmq.spark.connector.log import LogReader, Span
from ppmq.spark.daemon import DaemonClient, Extent

MOST_SAMPLES = 100_000


def file_samples(file: Path) -> list[Stored]:
    """Return the first lines that are not blank, as messages of now whose offsets are line numbers."""
    now, messages = format_instant(time.time_ns()), []
    try:
        with file.open("rb") as lines:
            filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
            for number, line in islice(filled, MOST_SAMPLES):
                if number == 1 and line.startswith((BOM_UTF16_LE, BOM_UTF16_BE, b"\x1f\x8b")):
                    raise Error(f"{file} is compressed or in UTF-16; it must be lines of UTF-8 text")
                payload = line.removesuffix(b"\n").removesuffix(b"\r")
                try:
                    messages.append(Stored(str(number), payload.decode(), number, now))
                except UnicodeDecodeError:
                    messages.append(
                        Stored(str(number), b64encode(payload).decode(), number, now, encoding="base64")
                    )
    except OSError as error:
        raise Error(f"{file}: {error.strerror}") from None
    if not messages:
        raise Error(f"{file} has no lines")
    return messages


def topic_samples(daemon: DaemonClient, topic: str, extent: Extent, most: int | None) -> Iterator[list[str]]:
    """Yield the payloads of the newest messages that the topic holds, page by page."""
    after = extent.first - 1 if most is None else max(extent.first - 1, extent.offset - most)
    for page in LogReader(daemon, fail_on_loss=False).pages(Span(topic, extent.epoch, after, extent.offset)):
        yield payload_texts(page)
