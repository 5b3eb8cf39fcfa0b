"""The settings of a pipeline. docs/reference/pipelines.md says what each one means.

The daemon reads them too, so nothing here may need Spark: `ppmq pipeline` checks the schema and the SQL.
"""

import re
from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct, field

from ppmq.config.marks import FilePath, TableLocation
from ppmq.protocol.addresses import check_name
from ppmq.protocol.errors import quoted
from ppmq.protocol.limits import Duration

# These are the names that `Formats` takes beside strptime patterns. A unit is given as its count in a second.
EPOCH_UNITS = {"epoch_s": 1, "epoch_ms": 10**3, "epoch_us": 10**6, "epoch_ns": 10**9}
SYSLOG = "syslog"

# Java, Go and nginx name a group (?<name>...), and Python (?P<name>...). Escapes and classes are skipped.
_GROUP_WITHOUT_P = re.compile(r"(\\.|\[\^?\]?(?:\\.|[^\]\\])*\])|\(\?<(?=\w)", re.DOTALL)
_URL = re.compile(r"(^|/)[a-z][a-z0-9]*:/")
_ESCAPE = re.compile(r"%[0-9a-fA-F]{2}")


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Raises re.error. A YAML block's last line break is not part of the pattern."""
    return re.compile(_GROUP_WITHOUT_P.sub(lambda found: found[1] or "(?P<", pattern.rstrip("\r\n")))


class Watermark(Struct, frozen=True, rename="pascal"):
    column: str
    delay_ns: Duration = field(name="Delay")
    idle_ns: Duration | None = field(default=None, name="Idle")

    def __post_init__(self) -> None:
        if self.idle_ns == 0:
            raise ValueError("Idle must be more than 0")


class LookupTable(Struct, frozen=True, rename="pascal"):
    """A file or table that the SQL may join with."""

    csv: FilePath | None = None
    json: FilePath | None = None
    parquet: FilePath | None = None
    delta: TableLocation | None = None
    schema: str | None = None

    def __post_init__(self) -> None:
        if [self.csv, self.json, self.parquet, self.delta].count(None) != 3:
            raise ValueError("a table takes one of Csv, Json, Parquet and Delta")
        if self.schema is not None and (self.parquet or self.delta):
            raise ValueError("Schema is for Csv and Json, as Parquet and Delta have their own")
        for key, path in (("Csv", self.csv), ("Json", self.json), ("Parquet", self.parquet)):
            _check_path(key, path)
        _check_delta(self.delta)

    @property
    def location(self) -> str:
        return self.csv or self.json or self.parquet or self.delta or ""


class Destination(Struct, frozen=True, rename="pascal"):
    """A topic, with the columns that fill its messages' fields, or a Parquet folder, or a Delta table."""

    topic: str | None = None
    key: str | None = None
    expires: str | None = None
    route_key: str | None = None
    priority: str | None = None
    retain: bool = False
    parquet: FilePath | None = None
    delta: TableLocation | None = None
    partition_by: tuple[str, ...] = ()
    keep_ns: Duration | None = field(default=None, name="Keep")

    def __post_init__(self) -> None:
        if [self.topic, self.parquet, self.delta].count(None) != 2:
            raise ValueError("To takes one of a Topic, a Parquet folder and a Delta table")
        if self.topic is not None:
            check_name("topic", self.topic)
            if self.partition_by:
                raise ValueError("PartitionBy is for Parquet and Delta, not for a Topic")
        elif any((self.key, self.expires, self.route_key, self.priority, self.retain)):
            raise ValueError("Key, Expires, RouteKey, Priority and Retain are for a Topic, not for a table")
        if self.keep_ns is not None and not (self.delta and self.partition_by and self.keep_ns):
            raise ValueError("Keep must be more than 0, and needs Delta with a DATE column in PartitionBy")
        _check_path("Parquet", self.parquet)
        _check_delta(self.delta)

    @property
    def table(self) -> str | None:
        return self.parquet or self.delta


class PipelineSettings(Struct, frozen=True, rename="pascal"):
    """The daemon keeps a cursor of the pipeline's name on each of its source topics."""

    name: str
    sources: tuple[str, ...] = field(name="From")
    to: Destination
    schema: str | None = None
    pattern: str | None = None
    formats: dict[str, str] = {}
    nulls: tuple[str, ...] = ()
    tables: dict[str, LookupTable] = {}
    sql: str = "SELECT * FROM messages"
    watermark: Watermark | None = None
    emit: Literal["updates", "final"] | None = None  # The default depends on the destination.
    # The default of this one depends on the destination too.
    every_ns: Duration | None = field(default=None, name="Every")
    time_zone: str = "UTC"
    checkpoint: FilePath | None = None  # The default is ppmq-pipelines/NAME under DataPath.
    rejects: str | None = None

    def __post_init__(self) -> None:
        check_name("pipeline", self.name)
        if "/" in self.name or self.name in (".", ".."):
            raise ValueError(f"pipeline name {quoted(self.name)} must also serve as the name of a folder")
        if self.rejects is not None:
            check_name("topic", self.rejects)
        if not self.sources or len(set(self.sources)) < len(self.sources):
            raise ValueError("From takes a topic, or a list of different topics")
        for source in self.sources:
            if source in (self.to.topic, self.rejects_topic):
                raise ValueError(f"it writes to {quoted(source)}, which it reads, and so would never end")
        if self.to.table is not None and self.emit == "updates":
            raise ValueError("a table takes only `Emit: final`, as a row that is written cannot be updated")
        if self.every_ns == 0:
            raise ValueError("Every must be more than 0")
        _check_path("Checkpoint", self.checkpoint)
        if self.schema is None and (self.pattern is not None or self.formats or self.nulls):
            raise ValueError("Pattern, Formats and Nulls need a Schema, whose columns they fill")
        if self.pattern is not None:
            try:
                compile_pattern(self.pattern)
            except re.error as error:
                raise ValueError(f"Pattern is not a regular expression: {error}") from None
        for format in self.formats.values():
            _check_format(format)
        for name in self.tables:
            if not re.fullmatch(r"\w+", name, re.ASCII) or name.lower() == "messages":
                raise ValueError(
                    f"table {quoted(name)} needs a name of letters, digits and _, not `messages`"
                )

    @property
    def rejects_topic(self) -> str | None:
        return None if self.rejects is None or self.rejects.lower() == "drop" else self.rejects

    @property
    def emits_updates(self) -> bool:
        return self.emit == "updates" if self.emit else self.to.topic is not None


def _check_format(format: str) -> None:
    if format in (*EPOCH_UNITS, SYSLOG):
        return
    try:
        if "%" not in format:
            raise ValueError
        datetime.strptime(datetime(2001, 2, 3, tzinfo=UTC).strftime(format), format)
    except (ValueError, re.error):
        raise ValueError(
            f"Formats: {quoted(format)} is none of {', '.join(EPOCH_UNITS)} and {SYSLOG}, "
            'nor a strptime pattern such as "%Y-%m-%d %H:%M:%S"'
        ) from None


def _check_path(key: str, path: str | None) -> None:
    if path is not None and _URL.search(path):
        raise ValueError(f"{key} must be a path, which may be on a mounted disk, and not a URL")


def _check_delta(location: str | None) -> None:
    if location is not None and _URL.search(location) and not re.match(r"s3://[^/]", location):
        raise ValueError("Delta must be the path of a folder, or s3://BUCKET/PATH")
    if location is not None and not _URL.search(location) and (escape := _ESCAPE.search(location)):
        raise ValueError(f"deltalake would read {quoted(escape[0])} as an escape; name a folder without it")
