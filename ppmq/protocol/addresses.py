"""Names, addresses and filters.

An address is `topic` or `topic/route-key`. A filter is an address in which `+` stands for one level, and a
last `#` for any number of them. The empty string has no levels, so `#` matches it and `+` does not.
"""

import re

from ppmq.protocol.errors import quoted

NAME_BYTES = 255
# This topic takes the MQTT names that no other topic does. Its addresses are route keys alone.
BUILT_IN_TOPIC = "$mqtt"

# Surrogates are how Python holds the bytes of a command line that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def check_name(kind: str, name: str) -> None:
    """Raise ValueError unless this can name a topic, subscriber, cursor or other `kind` of thing."""
    if not name:
        raise ValueError(f"the {kind} name is empty")
    if _UNPRINTABLE.search(name):
        raise ValueError(f"{kind} name {quoted(name)} has a control character or is not UTF-8")
    if len(name.encode()) > NAME_BYTES:
        raise ValueError(f"{kind} name {quoted(name)} is longer than {NAME_BYTES} bytes")
    if kind == "topic":
        if "+" in name or "#" in name:
            raise ValueError(f"topic name {quoted(name)} has + or #, which are the wildcards of filters")
        if name.startswith("$") and name != BUILT_IN_TOPIC:
            raise ValueError(f"topic name {quoted(name)} starts with $, which marks the daemon's own topics")


def check_route_key(text: str) -> None:
    """Raise ValueError unless a message may carry this route key."""
    if "+" in text or "#" in text:
        raise ValueError(f"route key {quoted(text)} has + or #, which are the wildcards of filters")
    if "\0" in text:
        raise ValueError(f"route key {quoted(text)} has a NUL character")


def check_filter(text: str) -> None:
    """Raise ValueError unless this is a filter."""
    if not text:
        raise ValueError("the filter is empty; write # to match everything")
    if "\0" in text:
        raise ValueError(f"filter {quoted(text)} has a NUL character")
    if "#" in text[:-1]:
        raise ValueError(f"filter {quoted(text)} has a # before its end; + stands for one level")
    if any(len(level) > 1 and ("+" in level or "#" in level) for level in text.split("/")):
        raise ValueError(f"filter {quoted(text)} has a wildcard inside a level; write it like a/+/c or a/#")


def matches(filter: str, address: str) -> bool:
    return filter == "#" or filter == address or covers(filter, address)


def grants(filter: str, address: str) -> bool:
    """This is `matches`, except that a leading wildcard never reaches a `$` name."""
    if address.startswith("$") and filter.startswith(("+", "#")):
        return False
    return matches(filter, address)


def covers(wide: str, narrow: str) -> bool:
    """Say whether every address that matches `narrow` also matches `wide`."""
    outer = levels(wide)
    inner = narrow.split("/", len(outer)) if narrow else []  # Deeper levels make no difference.
    for outer_level, inner_level in zip(outer, inner, strict=False):
        if outer_level == "#":
            return True
        if inner_level == "#" or outer_level not in ("+", inner_level):
            return False
    return len(outer) == len(inner) or outer[len(inner) :] == ["#"]


def overlaps(f: str, g: str) -> bool:
    """Say whether some address matches both filters."""
    shorter, longer = sorted((levels(f), levels(g)), key=len)
    for pair in zip(shorter, longer, strict=False):
        if "#" in pair:
            return True
        if "+" not in pair and pair[0] != pair[1]:
            return False
    return longer[len(shorter) :] in ([], ["#"])


def is_literal(filter: str) -> bool:
    return "+" not in filter and "#" not in filter


def literal_prefix(filter: str) -> str:
    """Return the text with which every matching address begins."""
    return filter if is_literal(filter) else re.split("[+#]", filter)[0].removesuffix("/")


def levels(text: str) -> list[str]:
    return text.split("/") if text else []
