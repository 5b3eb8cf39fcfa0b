"""Stored messages as Arrow columns, and Arrow rows as messages to publish."""

from base64 import b64decode, b64encode
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import pyarrow as pa
from msgspec import Struct
from pyspark.sql import types
from pyspark.sql.pandas.types import to_arrow_schema

from ppmq.protocol.errors import Error, quoted
from ppmq.protocol.frames import Message
from ppmq.protocol.times import format_instant

_HOUR_CHARACTERS = len("2030-01-02T03")


class Stored(Struct, rename="pascal", gc=False):
    """One message, as a reply to READ has it."""

    key: str
    payload: str
    offset: int
    time: str
    priority: int = 0
    given_key: str | None = None
    encoding: str | None = None
    route_key: str | None = None
    tags: dict[str, str] | None = None

    def content(self) -> str | bytes:
        return b64decode(self.payload) if self.encoding else self.payload

    def text(self) -> str:
        """Return the payload as text, with a stand-in for each byte that is not UTF-8."""
        return b64decode(self.payload).decode(errors="surrogateescape") if self.encoding else self.payload


class Run(Struct, rename="pascal", gc=False):
    """Consecutive messages of one time that have nothing but a text payload."""

    offset: int
    time: str
    key_prefix: str
    payloads: list[str]

    @property
    def offsets(self) -> range:
        return range(self.offset, self.offset + len(self.payloads))


class Runs(Sequence[Stored]):
    """The messages of consecutive runs. Each is made only when it is asked for."""

    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        self.payloads = list(chain.from_iterable(run.payloads for run in runs))

    def __len__(self) -> int:
        return len(self.payloads)

    def __getitem__(self, index: Any) -> Any:
        payload, offset = self.payloads[index], self.runs[0].offset + index % len(self)
        run = self.runs[bisect_right(self.runs, offset, key=attrgetter("offset")) - 1]
        return Stored(f"{run.key_prefix}{offset}", payload, offset, run.time)


def payload_texts(page: Sequence[Stored]) -> list[str]:
    return page.payloads if isinstance(page, Runs) else [message.text() for message in page]


def published_hours(page: Sequence[Stored]) -> list[str]:
    """Return each message's time of publishing to the hour, such as 2030-01-02T03."""
    if isinstance(page, Runs):
        return list(
            chain.from_iterable([run.time[:_HOUR_CHARACTERS]] * len(run.payloads) for run in page.runs)
        )
    return [message.time[:_HOUR_CHARACTERS] for message in page]


def arrow_schema(columns: types.StructType) -> pa.Schema:
    return to_arrow_schema(columns, timezone="UTC")


SOURCE_SCHEMA = (
    types.StructType()
    .add("key", types.StringType())
    .add("value", types.StringType())
    .add("topic", types.StringType())
    .add("offset", types.LongType())
    .add("timestamp", types.TimestampType())
    .add("priority", types.IntegerType())
    .add("route_key", types.StringType())
    .add("tags", types.MapType(types.StringType(), types.StringType()))
)


def _values(page: Sequence[Stored]) -> pa.Array:
    """Spark's strings hold any bytes, so CAST(value AS BINARY) gives a binary payload back unharmed."""
    contents = [m.content() if m.encoding else m.payload for m in page]
    return pa.array(contents, pa.binary()).view(pa.string())


def _times(texts: list[str]) -> pa.Array:
    return pa.array(texts, pa.string()).cast(pa.timestamp("us", "UTC"))


_TAGS = pa.map_(pa.string(), pa.string())
_READERS: dict[str, Callable[[str, Sequence[Stored]], pa.Array]] = {
    "key": lambda _, page: pa.array([m.given_key or m.key for m in page], pa.string()),
    "value": lambda _, page: _values(page),
    "topic": lambda topic, page: pa.repeat(topic, len(page)),
    "offset": lambda _, page: pa.array([m.offset for m in page], pa.int64()),
    "timestamp": lambda _, page: _times([m.time for m in page]),
    "priority": lambda _, page: pa.array([m.priority for m in page], pa.int32()),
    "route_key": lambda _, page: pa.array([m.route_key for m in page], pa.string()),
    "tags": lambda _, page: pa.array([m.tags for m in page], _TAGS),
}
# These make the same columns of runs, without an object for each message.
_RUN_READERS: dict[str, Callable[[str, Runs], pa.Array]] = {
    "key": lambda _, page: pa.array(
        [f"{r.key_prefix}{n}" for r in page.runs for n in r.offsets], pa.string()
    ),
    "value": lambda _, page: pa.array(page.payloads, pa.string()),
    "topic": _READERS["topic"],
    "offset": lambda _, page: pa.array(range(page[0].offset, page[-1].offset + 1), pa.int64()),
    "timestamp": lambda _, page: pa.concat_arrays(
        [
            pa.repeat(time, len(run.payloads))
            for time, run in zip(_times([r.time for r in page.runs]), page.runs, strict=True)
        ]
    ),
    "priority": lambda _, page: pa.repeat(pa.scalar(0, pa.int32()), len(page)),
    "route_key": lambda _, page: pa.nulls(len(page), pa.string()),
    "tags": lambda _, page: pa.nulls(len(page), _TAGS),
}


def source_columns(names: Sequence[str], topic: str, page: Sequence[Stored]) -> dict[str, pa.Array]:
    if isinstance(page, Runs):
        return {name: _RUN_READERS[name](topic, page) for name in names}
    return {name: _READERS[name](topic, page) for name in names}


def to_source_batch(topic: str, page: Sequence[Stored]) -> pa.RecordBatch:
    return pa.record_batch(source_columns(SOURCE_SCHEMA.names, topic, page))


# A sink takes these types in each column, by Spark's names for them.
_SINK_TYPES = {
    "value": ("string", "binary"),
    "key": ("string",),
    "priority": ("int", "bigint", "smallint", "tinyint"),
    "route_key": ("string",),
    "tags": ("map<string,string>",),
    "expires": ("timestamp",),
    "retain": ("boolean",),
}


def check_sink_schema(schema: types.StructType) -> None:
    names = [name.lower() for name in schema.names]
    if "value" not in names:
        raise Error("the rows need a column `value`, the payload; to_json(struct(*)) AS value makes one")
    for name, column in zip(names, schema, strict=True):
        kind = column.dataType.simpleString()
        if names.count(name) > 1:
            raise Error(f"the rows have two columns named {quoted(name)}")
        if name in _SINK_TYPES:
            if kind not in (*_SINK_TYPES[name], "void"):
                raise Error(f"column `{name}` is {kind}; cast it to {_SINK_TYPES[name][0]}")
        elif name not in SOURCE_SCHEMA.names:  # Those are ignored, so that a topic can be copied.
            raise Error(
                f"a message has no place for column {quoted(name)}; it takes {', '.join(_SINK_TYPES)}"
            )


def to_messages(batches: Iterable[pa.RecordBatch]) -> Iterator[Message]:
    return chain.from_iterable(map(_batch_messages, batches))


def _batch_messages(batch: pa.RecordBatch) -> Iterator[Message]:
    columns = {name.lower(): column for name, column in zip(batch.schema.names, batch.columns, strict=True)}

    def values(name: str, kind: pa.DataType | None = None) -> list[Any]:
        if name not in columns:
            return [None] * len(batch)
        found: list[Any] = (columns[name].cast(kind) if kind else columns[name]).to_pylist()
        return found

    for value, key, priority, route_key, tags, expires_us, retain in zip(
        values("value", pa.large_binary()),
        values("key"),
        values("priority"),
        values("route_key"),
        values("tags"),
        values("expires", pa.int64()),
        values("retain"),
        strict=True,
    ):
        message = Message(key=key, priority=priority or 0, route_key=route_key, retain=bool(retain))
        try:
            message.payload = value.decode() if value else ""
        except UnicodeDecodeError:
            message.payload, message.encoding = b64encode(value).decode(), "base64"
        if tags:
            message.tags = {name: text for name, text in tags if text is not None}
        if expires_us is not None:
            message.expires = format_instant(expires_us * 1000)
        yield message
