"""Reads a frame as Go does. The rules are derived from the structs, so a new field needs no change here."""

import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import inspect

from ppmq.protocol.frames import Frame, Int64

_Tidy = Callable[[Any], Any]

_HIGH, _LOW = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_SURROGATE = re.compile(f"{_HIGH}|{_LOW}")
_LONE_SURROGATE = re.compile(f"{_HIGH}(?!{_LOW})|{_LOW}(?<!{_HIGH}{_LOW})")
_decode_untyped = msgspec.json.Decoder(float_hook=float).decode  # The hook lets 1e999 through.


def repair_text(data: bytes | bytearray) -> str:
    """Return the JSON with U+FFFD for invalid UTF-8 and for escapes of lone surrogates."""
    text = data.decode(errors="replace")
    if _SURROGATE.search(text):
        # Once escaped backslashes are respelled, every backslash begins an escape.
        text = _LONE_SURROGATE.sub("\ufffd", text.replace("\\\\", "\\u005c"))
    return text


def decode_frame(text: str) -> Frame:
    """Raises msgspec's ValidationError for a wrong type, and its DecodeError for broken JSON."""
    fields = _tidy_frame(_decode_untyped(text))
    frame = msgspec.convert(fields, Frame)
    for name in FREE_FORM_FIELDS:
        if not _integers_fit(msgspec.to_builtins(getattr(frame, name))):
            raise msgspec.ValidationError(f"An integer does not fit in 64 bits - at `$.{name}`")
    return frame


def _integers_fit(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_integers_fit, value.values()))
    if isinstance(value, list):
        return all(map(_integers_fit, value))
    return not isinstance(value, int) or _INT64.ge <= value <= _INT64.le


def _tidier(kind: inspect.Type) -> _Tidy | None:
    """Return a function that respells a value's field names and drops its nulls, or None if it has neither.

    A value of the wrong type passes unchanged, for msgspec to name.
    """
    match kind:
        case inspect.UnionType():
            return next(filter(None, map(_tidier, kind.types)), None)
        case inspect.StructType():
            return _struct_tidier(kind)
        case inspect.ListType():
            return _list_tidier(_tidier(kind.item_type))
        case inspect.DictType() if not _is_free_form(kind):
            return _tidy_dict
    return None


def _struct_tidier(kind: inspect.StructType) -> _Tidy:
    fields = {field.encode_name.casefold(): (field.encode_name, _tidier(field.type)) for field in kind.fields}

    def tidy(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        known = {}
        for spelling, item in value.items():
            if item is not None and (field := fields.get(spelling.casefold())):
                name, tidy_item = field
                known[name] = tidy_item(item) if tidy_item else item
        return known

    return tidy


def _list_tidier(tidy_item: _Tidy | None) -> _Tidy:
    def tidy(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        return [tidy_item(item) if tidy_item else item for item in value if item is not None]

    return tidy


def _tidy_dict(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: item for name, item in value.items() if item is not None}


def _is_free_form(kind: inspect.Type) -> bool:
    match kind:
        case inspect.UnionType():
            return any(map(_is_free_form, kind.types))
        case inspect.StructType():
            return any(_is_free_form(field.type) for field in kind.fields)
        case inspect.ListType():
            return _is_free_form(kind.item_type)
        case inspect.DictType():
            return _is_free_form(kind.value_type)
    return isinstance(kind, inspect.AnyType)


_INT64: Any = inspect.type_info(Int64)
_FRAME: Any = inspect.type_info(Frame)
_tidy_frame = _struct_tidier(_FRAME)

# Their types bound neither nesting nor integers, so the typed decoder alone cannot vouch for them.
FREE_FORM_FIELDS: tuple[str, ...] = tuple(field.name for field in _FRAME.fields if _is_free_form(field.type))
