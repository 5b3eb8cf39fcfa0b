"""Finds a `Schema`, with its `Pattern`, `Formats` and `Nulls`, that fits sample payloads."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC
from typing import Any

import yaml
from pyspark.sql import types

from ppmq.config.pipelines import SYSLOG
from ppmq.spark.parsing.payloads import UNUSABLE_NAME, RowFormat, json_object, plain_line
from ppmq.spark.parsing.times import formats_for, read_time
from ppmq.spark.parsing.values import Fraction, Rules, format_as_yaml

_QUOTED = r'(?:[^"\\]|\\.)*'
_ACCESS_LOG = (
    rf'^(?P<ip>\S+) \S+ (?P<user>[^"]*) \[(?P<time>[^\]"]+)\] "(?P<request>{_QUOTED})" '
    r"(?P<status>\d{3}) (?P<size>\d+|-)"
)
# These are the lines of web servers' access and error logs, and of syslog.
_KNOWN_PATTERNS = tuple(
    map(
        re.compile,
        (
            rf'{_ACCESS_LOG}(?: "(?P<referer>{_QUOTED})" "(?P<agent>{_QUOTED})")?',
            r"^(?P<time>\w{3} [ \d]?\d \d\d:\d\d:\d\d(?:\.\d+)?|\d{4}-\d\d-\d\dT\S+) (?P<host>\S+) "
            r"(?P<program>[^\s\[:]+)(?:\[(?P<pid>\d+)\])?: (?P<message>.*)",
            r"^\[(?P<time>\w{3} \w{3} [^\]]+)\] \[(?P<level>[^\]]+)\] (?P<message>.*)",
            r"^(?P<time>\d{4}/\d\d/\d\d \d\d:\d\d:\d\d) \[(?P<level>\w+)\] (?P<message>.*)",
        ),
    )
)
_NULL_TEXTS = frozenset({"", "-", "null", "NULL", "N/A"})
# A text with a leading zero, such as a postal code, is no number.
_INTEGER = re.compile(r"-?(0|[1-9]\d{0,17})", re.ASCII)
_DECIMAL = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?", re.ASCII)
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_TIME_NAME = re.compile(r"(?i:time|date|epoch|^(t|ts|at|ms|msec|day|created|updated)$|_(at|ts)$)|[a-z]At$")
_SAMPLE_HOUR = "2000-01-01T00"
_MOST_MEMBERS = 500  # An object with more names than this is taken for a map.
_MOST_DEPTH = 16
_NO_FORMAT = ""


@dataclass
class Inferred:
    fields: list[types.StructField] = field(default_factory=list)
    pattern: str | None = None
    formats: dict[str, str] = field(default_factory=dict)
    nulls: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)  # These say what is left for the user to decide.

    def as_yaml(self) -> str:
        """Return the keys of a pipeline, with the notes as comments."""
        lines = [f"# {note}" for note in self.notes]
        if self.pattern:
            lines.append(f"Pattern: {_yaml_text(self.pattern)}")
        lines.append(f"Schema: {_yaml_text(_columns_ddl(self.fields, ' '))}")
        if self.formats:
            entries = (
                f"{_yaml_key(path)}: {format_as_yaml(format)}" for path, format in self.formats.items()
            )
            lines.append(f"Formats: {{{', '.join(entries)}}}")
        if self.nulls:
            lines.append(f"Nulls: {json.dumps(sorted(self.nulls))}")
        return "\n".join(lines)

    def row_format(self) -> RowFormat:
        """Return a format for queries, in which no text is turned into a null."""
        formats = {path.lower(): format for path, format in self.formats.items()}
        return RowFormat(self.fields, self.pattern, Rules(formats, frozenset(self.nulls), keeps_text=True))


def infer(pages: Iterable[Sequence[str]]) -> Inferred:
    """Choose JSON or a known kind of log by the first page, and types that fit all of the pages."""
    root, pattern, counts = _Column("", 0), None, Counter[str]()
    for page in pages:
        if not counts["all"]:
            pattern = _likeliest_pattern(page)
        rows = [row for text in page if (row := _split(text, pattern)) is not None]
        root.add(rows)
        counts.update(all=len(page), read=len(rows))
    inferred = Inferred(pattern=pattern and pattern.pattern)
    inferred.fields = root.fields("", inferred)
    if inferred.fields and (unread := counts["all"] - counts["read"]):
        cause = "do not match the Pattern" if pattern else "are not JSON objects"
        inferred.notes.append(f"{unread:,} of {counts['all']:,} samples {cause}, so set Rejects.")
    return inferred


def _columns_ddl(fields: Iterable[types.StructField], separator: str) -> str:
    def name(text: str) -> str:
        return text if re.fullmatch(r"[A-Za-z_]\w*", text, re.ASCII) else f"`{text.replace('`', '``')}`"

    return ", ".join(f"{name(each.name)}{separator}{_type_ddl(each.dataType)}" for each in fields)


def _type_ddl(kind: types.DataType) -> str:
    if isinstance(kind, types.StructType):
        return f"STRUCT<{_columns_ddl(kind, ': ')}>"
    if isinstance(kind, types.ArrayType):
        return f"ARRAY<{_type_ddl(kind.elementType)}>"
    return kind.simpleString().upper()


def _yaml_text(text: str) -> str:
    return yaml.safe_dump(text, width=math.inf).removesuffix("...\n").strip()


def _yaml_key(path: str) -> str:
    return path if re.fullmatch(r"[A-Za-z_][\w.]*", path, re.ASCII) else json.dumps(path)


def _split(text: str, pattern: re.Pattern[str] | None) -> dict[str, Any] | None:
    if pattern is None:
        return json_object(text)
    match = pattern.search(plain_line(text))
    return match.groupdict() if match else None


def _likeliest_pattern(page: Sequence[str]) -> re.Pattern[str] | None:
    choices = (None, *_KNOWN_PATTERNS)
    return max(choices, key=lambda pattern: sum(_split(text, pattern) is not None for text in page[:1000]))


class _Column:
    """What the values of one field, at any depth, could all be read as."""

    def __init__(self, name: str, depth: int) -> None:
        self._depth = depth
        self._may_count_time = _TIME_NAME.search(name) is not None
        self._name = name
        self._kinds: set[type] = set()
        self._members: dict[str, _Column] = {}
        self._has_many_members = False
        self._element: _Column | None = None
        self._nulls: set[str] = set()
        self._is_integer = self._is_number = self._is_date = True
        self._time_formats: list[str] | None = None  # It is None until the first value.

    def add(self, values: Sequence[Any]) -> None:
        kinds = set(map(type, values)) - {type(None)}
        if self._depth < _MOST_DEPTH:
            if dict in kinds:
                self._add_objects([value for value in values if type(value) is dict])
            if list in kinds:
                self._element = self._element or _Column(self._name, self._depth + 1)
                self._element.add([each for value in values if type(value) is list for each in value])
        if str in kinds:
            distinct = dict.fromkeys(value for value in values if type(value) is str)
            self._nulls |= distinct.keys() & _NULL_TEXTS
            if texts := [text for text in distinct if text not in _NULL_TEXTS]:
                self._is_integer = self._is_integer and all(map(_INTEGER.fullmatch, texts))
                self._is_number = self._is_number and all(map(_DECIMAL.fullmatch, texts))
                self._is_date = self._is_date and all(map(_DATE.fullmatch, texts))
                self._narrow_time_formats(texts)
            else:
                kinds.remove(str)
        if kinds & {int, Fraction}:
            numbers = dict.fromkeys(value for value in values if type(value) in (int, Fraction))
            self._is_date = False
            self._is_integer = self._is_integer and Fraction not in kinds and max(map(abs, numbers)) < 1 << 63
            self._is_number = self._is_number and not any(type(n) is int and abs(n) >> 53 for n in numbers)
            self._narrow_time_formats(map(str, numbers))
        self._kinds |= kinds

    def fields(self, prefix: str, inferred: Inferred) -> list[types.StructField]:
        fields: dict[str, types.StructField] = {}
        for name, member in self._members.items():
            if name.lower() in fields or UNUSABLE_NAME.search(name):
                inferred.notes.append(f"{prefix + name!a} is left out, as SQL cannot name it.")
            else:
                fields[name.lower()] = types.StructField(name, member._type(prefix + name, inferred))
        if self._has_many_members:
            inferred.notes.append(f"Only the first {_MOST_MEMBERS} fields are listed.")
        return list(fields.values())

    def _add_objects(self, objects: list[dict[str, Any]]) -> None:
        by_name: dict[str, list[Any]] = {}
        for each in objects:
            for name, value in each.items():
                by_name.setdefault(name, []).append(value)
        for name, values in by_name.items():
            if name not in self._members and len(self._members) >= _MOST_MEMBERS:
                self._has_many_members = True
            else:
                self._members.setdefault(name, _Column(name, self._depth + 1)).add(values)

    def _narrow_time_formats(self, texts: Iterable[str]) -> None:
        for text in texts:
            if self._time_formats is None:
                # A log may have syslog's times after some that need no format.
                self._time_formats = list(dict.fromkeys([_NO_FORMAT, *(formats_for(text) or [SYSLOG])]))
            self._time_formats = [format for format in self._time_formats if self._is_time(text, format)]
            if not self._time_formats:
                return

    def _is_time(self, text: str, format: str) -> bool:
        """A number is a time only by its field's name and its size, and a time of day alone is none."""
        is_number = _DECIMAL.fullmatch(text) or text.isdecimal()
        if (is_number and not self._may_count_time) or format.startswith("%H"):
            return False
        try:
            year = read_time(text, format or None, UTC, _SAMPLE_HOUR).year
        except ValueError:
            return False
        return 2001 <= year < 2100 if is_number and "%" not in format else True

    def _type(self, path: str, inferred: Inferred) -> types.DataType:
        kind = self._narrowest_type(path, inferred)
        if not isinstance(kind, types.StringType):
            inferred.nulls |= self._nulls
        return kind

    def _narrowest_type(self, path: str, inferred: Inferred) -> types.DataType:
        if self._kinds == {dict} and self._depth < _MOST_DEPTH:
            members = [] if self._has_many_members else self.fields(f"{path}.", inferred)
            text = types.StringType()
            return types.StructType(members) if members else types.MapType(text, text)
        if self._kinds == {list} and self._element:
            return types.ArrayType(self._element._type(path, inferred))
        if self._kinds == {bool}:
            return types.BooleanType()
        if not self._kinds or not self._kinds <= {str, int, Fraction}:
            return types.StringType()
        match self._time_formats:
            case [format, *others] if format == _NO_FORMAT or not others:
                if format != _NO_FORMAT:
                    inferred.formats[path] = format
                is_date = self._is_date or ("%" in format and "%H" not in format)
                return types.DateType() if is_date else types.TimestampType()
            case [first, second, *_]:
                inferred.notes.append(f"{path!a} is left as text: it may be {first} or {second}.")
        if self._is_integer:
            return types.LongType()
        return types.DoubleType() if self._is_number else types.StringType()
