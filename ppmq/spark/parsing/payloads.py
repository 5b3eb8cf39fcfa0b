"""A pipeline's source: splits each payload into its fields.

Parsing here, and sending Spark only the columns that it needs, costs far less than from_json on `value`.
JSON's numbers and booleans go as such. Every other field goes as text, which Spark then converts.
"""

import re
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Annotated, Any

import msgspec
import pyarrow as pa
from pyspark.sql import types

from ppmq.config.pipelines import compile_pattern
from ppmq.spark.columns import SOURCE_SCHEMA, Stored, source_columns

PROBLEM = "_problem"  # why a payload could not be split, or null
NESTED = (types.ArrayType, types.MapType, types.StructType)
_BOM = "\ufeff"  # the first line of a file may bring one
_NOT_AN_OBJECT = "the payload is not a JSON object"
_FAULTY_FIELD = re.compile(r" - at `\$\.(.+)`$")


def _integer(bits: int) -> object:
    return Annotated[int, msgspec.Meta(ge=-(1 << bits - 1), le=(1 << bits - 1) - 1)] | None


# For each of Spark's types that needs no text: what to decode it as, and its column.
_NATIVE: dict[str, tuple[object, pa.DataType]] = {
    "tinyint": (_integer(8), pa.int8()),
    "smallint": (_integer(16), pa.int16()),
    "int": (_integer(32), pa.int32()),
    "bigint": (_integer(64), pa.int64()),
    "double": (float | None, pa.float64()),
    "boolean": (bool | None, pa.bool_()),
}


def field_column(index: int) -> str:
    return f"_field{index}"


def mismatch(field: types.StructField) -> str:
    return f"{field.name} is not of type {field.dataType.simpleString().upper()}"


class _Number(str):
    """A JSON number with a fraction, as it was written, so that a DECIMAL loses no digit."""

    __slots__ = ()


_encode = msgspec.json.Encoder(enc_hook=lambda number: msgspec.Raw(str(number))).encode


class Splitter:
    """Makes a batch of the chosen source columns, a column for each field, and PROBLEM."""

    def __init__(self, columns: Sequence[str], fields: list[types.StructField], pattern: str | None) -> None:
        self._columns = columns
        self._fields = fields
        self._pattern = None if pattern is None else compile_pattern(pattern)
        self.schema = types.StructType([SOURCE_SCHEMA[name] for name in columns])
        for index, field in enumerate(fields):
            is_native = pattern is None and field.dataType.simpleString() in _NATIVE
            self.schema.add(field_column(index), field.dataType if is_native else types.StringType())
        self.schema.add(PROBLEM, types.StringType())

    def __call__(self, topic: str, page: list[Stored]) -> pa.RecordBatch:
        problems: dict[int, str] = {}
        texts = [message.payload for message in page]
        if any(map(attrgetter("encoding"), page)):
            texts = list(_decoded(page, problems))
        split: list[pa.Array] = []
        if self._pattern:
            split += self._split_lines(self._pattern, texts, problems)
        elif self._fields:
            split += self._split_json(texts, problems)
        for field, column in zip(self._fields, split, strict=True):
            if isinstance(field.dataType, NESTED):
                for row in _not_json(column):
                    problems.setdefault(row, mismatch(field))
        columns = [*source_columns(self._columns, topic, page).values(), *split]
        if problems:
            columns.append(pa.array([problems.get(row) for row in range(len(page))], pa.string()))
        else:
            columns.append(pa.nulls(len(page), pa.string()))
        return pa.record_batch(columns, names=self.schema.names)

    def _split_json(self, texts: list[str], problems: dict[int, str]) -> Iterator[pa.Array]:
        fields = {f"field{index}": field for index, field in enumerate(self._fields)}
        kinds = {
            name: _NATIVE.get(field.dataType.simpleString(), (Any, None)) for name, field in fields.items()
        }
        row_type = msgspec.defstruct(
            "Row",
            [(name, kind, None) for name, (kind, _) in kinds.items()],
            rename={name: field.name for name, field in fields.items()},
            gc=False,
        )
        # Not strict, so that "404" is a number too.
        decode = msgspec.json.Decoder(row_type, strict=False, float_hook=_Number).decode
        rows: list[msgspec.Struct] = []
        remaining = iter(texts)
        while len(rows) < len(texts):
            try:
                rows.extend(map(decode, remaining))  # it keeps those before a failure
            except (msgspec.DecodeError, RecursionError):
                try:
                    rows.append(decode(texts[len(rows)].removeprefix(_BOM)))
                except (msgspec.DecodeError, RecursionError) as error:
                    problems.setdefault(len(rows), self._reason(error))
                    rows.append(row_type())
        for name, (_, column_type) in kinds.items():
            values = list(map(attrgetter(name), rows))
            yield pa.array(values, column_type) if column_type else _as_text(values, problems)

    def _reason(self, error: Exception) -> str:
        at = _FAULTY_FIELD.search(str(error))
        faulty = (mismatch(field) for field in self._fields if at and field.name == at[1])
        return next(faulty, _NOT_AN_OBJECT)

    def _split_lines(
        self, pattern: re.Pattern[str], texts: list[str], problems: dict[int, str]
    ) -> Iterator[pa.Array]:
        matches = [pattern.search(text.removeprefix(_BOM).rstrip("\r\n")) for text in texts]
        for row, match in enumerate(matches):
            if match is None:
                problems.setdefault(row, "the payload does not match the Pattern")
        groups = {name.lower(): number for name, number in pattern.groupindex.items()}
        for field in self._fields:
            number = groups[field.name.lower()]
            yield pa.array([match and match[number] for match in matches], pa.string())


def _decoded(page: list[Stored], problems: dict[int, str]) -> Iterator[str]:
    for row, message in enumerate(page):
        content = message.content()
        try:
            yield content.decode() if isinstance(content, bytes) else content
        except UnicodeDecodeError:
            problems[row] = "the payload is not UTF-8 text"
            yield ""


def _not_json(texts: pa.Array) -> Iterator[int]:
    """The rows that are not one JSON value. Spark would take the start of such a text, and pass the rest."""
    decode = msgspec.json.Decoder(msgspec.Raw).decode
    for row, text in enumerate(texts.to_pylist()):
        try:
            decode("null" if text is None else text)
        except (msgspec.DecodeError, RecursionError):
            yield row


def _as_text(values: list[Any], problems: dict[int, str]) -> pa.Array:
    """Strings as they are, and any other value as its JSON."""
    try:
        return pa.array(values, pa.string())
    except (pa.ArrowTypeError, pa.ArrowInvalid):
        texts: list[str | bytes | None] = []
    for row, value in enumerate(values):
        try:
            texts.append(value if value is None or isinstance(value, str) else _encode(value))
        except RecursionError:  # encoding takes a few more frames than decoding did
            problems.setdefault(row, _NOT_AN_OBJECT)
            texts.append(None)
    return pa.array(texts, pa.string())
