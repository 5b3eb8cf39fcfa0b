"""The rules that convert a payload's value to its column's type. They are the same at every depth."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, date
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache, partial
from typing import Any

import msgspec
from pyspark.errors import PySparkException
from pyspark.sql import types

from ppmq.spark.parsing.intervals import UnitInterval, calendar_interval, time_of_day
from ppmq.spark.parsing.times import find_zone, formats_for, read_time, unix_us

TIME_TYPES = (types.TimestampType, types.TimestampNTZType, types.DateType)
TEXT_TYPES = (types.StringType, types.CharType, types.VarcharType)
_BITS = {"tinyint": 8, "smallint": 16, "int": 32, "bigint": 64}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,4})?", re.ASCII)
_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE)
_LARGEST_FLOAT = 3.4028235e38
_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
_TRUTH |= dict.fromkeys(("false", "f", "no", "n", "0"), False)
_EPOCH_DAY = date(1970, 1, 1).toordinal()
_CACHED_TIMES = 4096

# A converter takes a decoded value and the hour in which its message was published. It raises Malformed.
Converter = Callable[[Any, str], Any]


class Malformed(Exception):
    """Says why a value does not fit its column, without quoting it."""


class Fraction(str):
    """A JSON number that is not whole, kept as it was written so that a DECIMAL loses no digit."""

    __slots__ = ()


@dataclass(frozen=True)
class Rules:
    """The settings that bear on conversion."""

    formats: Mapping[str, str] = field(default_factory=dict)  # The keys are dotted paths, in lower case.
    nulls: frozenset[str] = frozenset()
    zone: str = "UTC"
    keeps_text: bool = False  # If this is set, `nulls` do not apply to STRING columns.


_encode = msgspec.json.Encoder(enc_hook=lambda number: msgspec.Raw(str(number))).encode
# Unlike msgspec, this takes NaN, raw control characters and halves of surrogate pairs, as loggers write them.
decode_leniently = json.JSONDecoder(parse_float=Fraction, parse_constant=Fraction, strict=False).decode


def converter(kind: types.DataType, path: str, rules: Rules) -> Converter:
    """Return the function that makes what pyarrow takes for `sent_type(kind)`."""
    is_text = isinstance(kind, (*TEXT_TYPES, types.BinaryType, types.VariantType))
    if isinstance(kind, types.VariantType) or (is_text and rules.keeps_text):
        nulls = frozenset[str]()
    else:
        nulls = rules.nulls if is_text else rules.nulls | {"null", "NULL", "Null"}
    convert = _for_type(kind, path, rules)
    mismatch = f"{path} is not of type {kind.simpleString().upper()}"

    def checked(value: Any, hour: str) -> Any:
        if value is None or (isinstance(value, str | int) and str(value) in nulls):
            return None
        try:
            return convert(value, hour)
        except UnicodeEncodeError:
            raise Malformed(f"{path} is not valid Unicode") from None
        except (ValueError, TypeError, ArithmeticError, RecursionError, PySparkException):
            raise Malformed(mismatch) from None

    return checked


def sent_type(kind: types.DataType) -> types.DataType:
    """Return the type in which a column goes to Spark. An INTERVAL or TIME goes as text, to be cast."""
    match kind:
        case types.StructType():
            return types.StructType([types.StructField(each.name, sent_type(each.dataType)) for each in kind])
        case types.ArrayType():
            return types.ArrayType(sent_type(kind.elementType))
        case types.MapType():
            return types.MapType(sent_type(kind.keyType), sent_type(kind.valueType))
    others = (types.NumericType, types.BooleanType, types.BinaryType, types.VariantType, *TIME_TYPES)
    return kind if isinstance(kind, others) else types.StringType()


def _for_type(kind: types.DataType, path: str, rules: Rules) -> Converter:
    if isinstance(kind, TIME_TYPES):
        return _for_time(kind, path, rules)
    match kind:
        case types.StructType():
            return _for_struct(kind, path, rules)
        case types.ArrayType():
            element = converter(kind.elementType, path, rules)
            return lambda value, hour: [element(each, hour) for each in _container(value, list)]
        case types.MapType():
            return _for_map(kind, path, rules)
        case types.IntegralType():
            return partial(_integer, 1 << _BITS[kind.simpleString()] - 1)
        case types.DecimalType():
            return partial(_decimal, Decimal(1).scaleb(-kind.scale), Context(kind.precision, ROUND_HALF_UP))
        case types.FractionalType():
            return partial(_float, _LARGEST_FLOAT if isinstance(kind, types.FloatType) else math.inf)
        case types.BooleanType():
            return _boolean
        case types.VariantType():
            return _variant
        case types.YearMonthIntervalType() | types.DayTimeIntervalType():
            return partial(_castable, UnitInterval(kind))
        case types.CalendarIntervalType():
            return partial(_castable, calendar_interval)
        case types.TimeType():
            return partial(_castable, time_of_day)
    return _text


def _for_struct(kind: types.StructType, path: str, rules: Rules) -> Converter:
    members = [(each, converter(each.dataType, f"{path}.{each.name}", rules)) for each in kind]

    def convert(value: Any, hour: str) -> dict[str, Any]:
        given, row = _container(value, dict), {}
        for member, convert_member in members:
            row[member.name] = convert_member(given.get(member.name), hour)
            if row[member.name] is None and not member.nullable:
                raise Malformed(f"{path}.{member.name} is missing")
        return row

    return convert


def _for_map(kind: types.MapType, path: str, rules: Rules) -> Converter:
    convert_key, convert_value = _for_type(kind.keyType, path, rules), converter(kind.valueType, path, rules)

    def convert(value: Any, hour: str) -> list[tuple[Any, Any]]:
        given = _container(value, dict)
        entries = {convert_key(key, hour): convert_value(each, hour) for key, each in given.items()}
        if len(entries) < len(given):
            raise ValueError
        return list(entries.items())

    return convert


def _for_time(kind: types.DataType, path: str, rules: Rules) -> Converter:
    format, zone = rules.formats.get(path.lower()), find_zone(rules.zone)

    @lru_cache(_CACHED_TIMES)  # The lines of a log share their times.
    def read(text: str, hour: str) -> int:
        try:
            time = read_time(text, format, zone, hour)
        except ValueError:
            if not (entries := [entry for entry in formats_for(text) if entry != format]):
                raise
            shown = " or ".join(f"{{{path}: {format_as_yaml(entry)}}}" for entry in entries)
            raise Malformed(
                f"{path} is not of type {kind.typeName().upper()} without Formats: {shown}"
            ) from None
        if isinstance(kind, types.DateType):
            return time.toordinal() - _EPOCH_DAY
        if isinstance(kind, types.TimestampNTZType):
            time = time.replace(tzinfo=UTC)
        return unix_us(time)

    return lambda value, hour: read(_scalar(value), hour)


def format_as_yaml(format: str) -> str:
    return json.dumps(format) if "%" in format else format


def _container(value: Any, kind: type) -> Any:
    """A group of a Pattern, or a string in JSON, may hold the JSON of an array or object."""
    if type(value) is str:
        value = decode_leniently(value)
    if not isinstance(value, kind):
        raise TypeError
    return value


def _scalar(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if type(value) is not int:
        raise TypeError
    return str(value)


def _number(value: Any) -> Decimal:
    if not _NUMBER.fullmatch(text := _scalar(value)):
        raise ValueError
    return Decimal(text)


def _integer(bound: int, value: Any, _: str) -> int:
    is_plain = type(value) is int or (type(value) is str and value.isascii() and value.isdecimal())
    number = int(value) if is_plain else _number(value)
    if not -bound <= number < bound or number != int(number):
        raise ValueError
    return int(number)


def _decimal(step: Decimal, context: Context, value: Any, _: str) -> Decimal:
    return _number(value).quantize(step, context=context)


def _float(bound: float, value: Any, _: str) -> float:
    text = _scalar(value)
    if not (abs(float(text)) < bound if _NUMBER.fullmatch(text) else _NOT_FINITE.fullmatch(text)):
        raise ValueError
    return float(text)


def _boolean(value: Any, _: str) -> bool:
    truth = value if isinstance(value, bool) else _TRUTH.get(_scalar(value).lower())
    if truth is None:
        raise ValueError
    return truth


def _text(value: Any, _: str) -> bytes:
    """Strings stay as they are, and any other value becomes its JSON."""
    return value.encode() if isinstance(value, str) else _encode(value)


def _castable(check: Callable[[str], str], value: Any, _: str) -> str:
    return check(_scalar(value))


def _variant(value: Any, _: str) -> dict[str, bytes]:
    variant = types.VariantVal.parseJson(_encode(value).decode())
    return {"value": variant.value, "metadata": variant.metadata}
