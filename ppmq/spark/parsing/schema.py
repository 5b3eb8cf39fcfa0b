"""Reads a pipeline's `Schema`, and checks the settings that refer to it."""

from collections.abc import Iterator, Mapping, Sequence

from pyspark.sql import types

from ppmq.config.errors import did_you_mean
from ppmq.config.pipelines import compile_pattern
from ppmq.protocol.errors import Error, quoted
from ppmq.spark.failures import attributed_to
from ppmq.spark.parsing.payloads import UNUSABLE_NAME
from ppmq.spark.parsing.values import TIME_TYPES


def parse_schema(text: str | None) -> list[types.StructField]:
    """Return the columns. This needs a running Spark."""
    if text is None:
        return []
    with attributed_to("Schema"):
        schema = types.DataType.fromDDL(text.strip().rstrip(","))
    if not isinstance(schema, types.StructType) or not schema.fields:
        raise Error("Schema: write each column's name and type, as in `ip STRING, status INT`")
    names = [name.lower() for name in schema.names]
    for name in schema.names:
        if names.count(name.lower()) > 1:
            raise Error(f"Schema: column {quoted(name)} is there twice")
        if UNUSABLE_NAME.search(name):
            raise Error(f"Schema: column {quoted(name)} has a quote, a backslash or a control character")
    return schema.fields


def check_pattern(pattern: str, fields: Sequence[types.StructField]) -> None:
    groups = [name.lower() for name in compile_pattern(pattern).groupindex]
    for name in (field.name for field in fields):
        if name.lower() not in groups:
            raise Error(f"Pattern: no group fills column {quoted(name)}; write one like (?P<{name}>\\S+)")


def check_formats(formats: Mapping[str, str], fields: Sequence[types.StructField]) -> None:
    times = {path.lower(): path for field in fields for path in _time_paths(field.dataType, field.name)}
    for path in formats:
        if path.lower() not in times:
            hint = did_you_mean(path, times.values())
            raise Error(f"Formats: the Schema has no TIMESTAMP or DATE named {quoted(path)}{hint}")


def _time_paths(kind: types.DataType, path: str) -> Iterator[str]:
    match kind:
        case types.StructType():
            for member in kind:
                yield from _time_paths(member.dataType, f"{path}.{member.name}")
        case types.ArrayType():
            yield from _time_paths(kind.elementType, path)
        case types.MapType():
            yield from _time_paths(kind.keyType, path)
            yield from _time_paths(kind.valueType, path)
        case _ if isinstance(kind, TIME_TYPES):
            yield path
