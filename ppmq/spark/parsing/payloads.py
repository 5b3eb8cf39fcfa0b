"""Parses a page of payloads into typed columns, and says why a row is malformed.

Parsing here, and sending Spark only the columns that it needs, costs far less than from_json on `value`.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from types import NoneType
from typing import Any

import msgspec
import pyarrow as pa
from pyspark.sql import Column, types
from pyspark.sql import functions as F

from ppmq.config.pipelines import compile_pattern
from ppmq.spark.columns import (
    SOURCE_SCHEMA,
    Runs,
    Stored,
    arrow_schema,
    payload_texts,
    published_hours,
    source_columns,
)
from ppmq.spark.parsing.values import (
    TEXT_TYPES,
    Converter,
    Fraction,
    Malformed,
    Rules,
    converter,
    decode_leniently,
    sent_type,
)

REASON = "_reason"  # This column says why a row is malformed, or is null.
NO_EVENT_TIME = "the Watermark's column is null"
_BOM = "\ufeff"  # The first line of a file may bring one.
_CHUNK_ROWS = 1000  # The objects of so many rows stay in the processor's cache, which is much quicker.

UNUSABLE_NAME = re.compile(r'["\\\x00-\x1f\ud800-\udfff]|^$')  # msgspec decodes no field of such a name.

Reasons = dict[int, str]  # The keys are the malformed rows' indexes in their page.


def field_column(index: int) -> str:
    """Name a field's column by its index, as its own name may be that of a source's column."""
    return f"_field{index}"


@dataclass(frozen=True)
class RowFormat:
    """All that decides how a payload becomes a row, or that it is malformed."""

    fields: Sequence[types.StructField] = ()
    pattern: str | None = None
    rules: Rules = field(default_factory=Rules)
    event_time: int | None = None  # This is the index of the watermark's field, which must not be null.
    uses_value: bool = True  # If this is set, the whole payload must be UTF-8, and not only its fields.


def typed_fields(format: RowFormat) -> list[Column]:
    """Return the fields of a parser's rows, under their own names and in their own types."""
    columns = []
    for index, each in enumerate(format.fields):
        column, kind = F.col(field_column(index)), each.dataType
        is_as_sent = sent_type(kind).simpleString() == kind.simpleString()
        columns.append((column if is_as_sent else column.cast(kind)).alias(each.name))
    return columns


class Parser:
    """Makes batches of the chosen source columns, a column for each field, and REASON. It can be pickled."""

    def __init__(self, format: RowFormat, columns: Sequence[str] = ()) -> None:
        self.format = format
        self._columns = columns
        self.schema = types.StructType([SOURCE_SCHEMA[name] for name in columns])
        for index, each in enumerate(format.fields):
            self.schema.add(field_column(index), sent_type(each.dataType))
        self.schema.add(REASON, types.StringType())

    def __reduce__(self) -> tuple[Any, ...]:
        return Parser, (self.format, self._columns)

    def __call__(self, topic: str, page: Sequence[Stored]) -> pa.RecordBatch:
        return self.batch(topic, page, *self.parse(page))

    @cached_property
    def arrow_schema(self) -> pa.Schema:
        return arrow_schema(self.schema)

    def batch(
        self, topic: str, page: Sequence[Stored], fields: list[pa.Array], reasons: Reasons
    ) -> pa.RecordBatch:
        if reasons:
            reason = pa.array([reasons.get(row) for row in range(len(page))], pa.string())
        else:
            reason = pa.nulls(len(page), pa.string())
        columns = [*source_columns(self._columns, topic, page).values(), *fields, reason]
        return pa.record_batch(columns, schema=self.arrow_schema)

    def parse(self, page: Sequence[Stored]) -> tuple[list[pa.Array], Reasons]:
        """Return a column for each field, in which a value that does not convert is null."""
        reasons: Reasons = {}
        if self.format.uses_value and not isinstance(page, Runs):
            binary = (row for row, message in enumerate(page) if message.encoding and not _is_utf8(message))
            reasons = dict.fromkeys(binary, "the payload is not UTF-8 text")
        if not self.format.fields:
            return [], reasons
        texts, hours, chunks = payload_texts(page), published_hours(page), []
        for start in range(0, len(page), _CHUNK_ROWS):
            found: Reasons = {}
            chunks.append(
                self._parse_chunk(
                    texts[start : start + _CHUNK_ROWS], hours[start : start + _CHUNK_ROWS], found
                )
            )
            for row, reason in found.items():
                reasons.setdefault(start + row, reason)
        return [pa.concat_arrays(parts) for parts in zip(*chunks, strict=True)], reasons

    def _parse_chunk(self, texts: list[str], hours: list[str], reasons: Reasons) -> list[pa.Array]:
        split = (
            self._split_json(texts, reasons) if self._pattern is None else self._split_lines(texts, reasons)
        )
        columns = [self._column(index, values, hours, reasons) for index, values in enumerate(split)]
        if all(column.null_count for column in columns):
            for row, values in enumerate(zip(*split, strict=True)):
                if values.count(None) == len(values):
                    reasons.setdefault(row, "the payload has none of the Schema's columns")
        for each, column in zip(self.format.fields, columns, strict=True):
            if not each.nullable:
                _note_nulls(column, f"{each.name} is missing", reasons)
        if self.format.event_time is not None:
            _note_nulls(columns[self.format.event_time], NO_EVENT_TIME, reasons)
        return columns

    @cached_property
    def _pattern(self) -> re.Pattern[str] | None:
        return None if self.format.pattern is None else compile_pattern(self.format.pattern)

    @cached_property
    def _converters(self) -> list[Converter]:
        return [converter(each.dataType, each.name, self.format.rules) for each in self.format.fields]

    @cached_property
    def _decoder(self) -> msgspec.json.Decoder[Any]:
        names = {field_column(index): each.name for index, each in enumerate(self.format.fields)}
        row = msgspec.defstruct("Row", [(name, Any, None) for name in names], rename=names, gc=False)
        return msgspec.json.Decoder(row, float_hook=Fraction)

    def _split_json(self, texts: list[str], reasons: Reasons) -> list[list[Any]]:
        names = [field_column(index) for index in range(len(self.format.fields))]
        rows: list[Any] = []
        remaining = iter(texts)
        while len(rows) < len(texts):
            try:
                rows.extend(map(self._decoder.decode, remaining))  # It keeps those before a failure.
            except (ValueError, RecursionError):
                if (given := json_object(texts[len(rows)])) is None:
                    reasons.setdefault(len(rows), "the payload is not a JSON object")
                values = ((given or {}).get(each.name) for each in self.format.fields)
                rows.append(self._decoder.type(*values))
        return [list(map(attrgetter(name), rows)) for name in names]

    def _split_lines(self, texts: list[str], reasons: Reasons) -> list[list[Any]]:
        assert self._pattern is not None
        matches = [self._pattern.search(plain_line(text)) for text in texts]
        for row, match in enumerate(matches):
            if match is None:
                reasons.setdefault(row, "the payload does not match the Pattern")
        groups = {name.lower(): number for name, number in self._pattern.groupindex.items()}
        split = []
        for each in self.format.fields:
            number = groups[each.name.lower()]
            values = [match and match[number] for match in matches]
            is_variant = isinstance(each.dataType, types.VariantType)
            split.append(list(map(_json_or_text, values)) if is_variant else values)
        return split

    def _column(self, index: int, values: list[Any], hours: list[str], reasons: Reasons) -> pa.Array:
        kind = self.arrow_schema.field(field_column(index)).type
        if (column := self._unconverted(values, self.format.fields[index].dataType, kind)) is not None:
            return column
        convert, converted = self._converters[index], []
        for row, (value, hour) in enumerate(zip(values, hours, strict=True)):
            try:
                converted.append(convert(value, hour))
            except Malformed as error:
                reasons.setdefault(row, str(error))
                converted.append(None)
        return pa.array(converted, kind)

    def _unconverted(self, values: list[Any], declared: types.DataType, kind: pa.DataType) -> pa.Array | None:
        """Return the column if every value has its type already, as is usual."""
        given, nulls = set(map(type, values)) - {NoneType}, self.format.rules.nulls
        with suppress(pa.ArrowException, OverflowError, UnicodeEncodeError):
            if isinstance(declared, TEXT_TYPES) and given <= {str}:
                if nulls and not self.format.rules.keeps_text and not nulls.isdisjoint(values):
                    values = [None if value in nulls else value for value in values]
                return pa.array(values, kind)
            if pa.types.is_integer(kind) and given <= {int} and not any(map(_is_integer, nulls)):
                return pa.array(values, kind)
        return None


def plain_line(text: str) -> str:
    return text.removeprefix(_BOM).rstrip("\r\n")


def json_object(text: str) -> dict[str, Any] | None:
    """Return the object that a payload holds, or None if it holds anything else."""
    try:
        given = decode_leniently(text.removeprefix(_BOM))
    except (ValueError, RecursionError):
        return None
    return given if isinstance(given, dict) else None


def _json_or_text(text: str | None) -> Any:
    try:
        return text and decode_leniently(text)
    except (ValueError, RecursionError):
        return text


def _is_utf8(message: Stored) -> bool:
    try:
        message.text().encode()
    except UnicodeEncodeError:
        return False
    return True


def _is_integer(text: str) -> bool:
    return text.removeprefix("-").isdecimal()


def _note_nulls(column: pa.Array, reason: str, reasons: Reasons) -> None:
    if column.null_count:
        for row, is_null in enumerate(column.is_null().to_pylist()):
            if is_null:
                reasons.setdefault(row, reason)
