"""Messages go to stdout unchanged for a pipe, escaped for a terminal, or as JSON."""

import base64
import json
import os
import sys
from collections.abc import Iterable
from typing import Any

import click
from msgspec import to_builtins

from ppmq.cli.options import printable
from ppmq.client.events import LoggedMessage, Position
from ppmq.client.messages import StoredMessage
from ppmq.protocol.errors import Error

WRITE_BYTES = 64 << 10

_LOGGED_FIELDS = (
    *("topic", "epoch", "offset", "time", "key", "payload", "priority", "expires"),
    *("route_key", "tags", "retain", "publisher"),
)

null_option = click.option("-0", "--null", is_flag=True, help="End each message with a NUL, not a newline.")
route_option = click.option(
    "--route", default="#", metavar="FILTER", help="Only these route keys, as home/+."
)
verbose_option = click.option("-v", "--verbose", is_flag=True, help="Put its address and a tab before each.")


class Since(click.ParamType):  # type: ignore[type-arg]  # Only newer clicks make it generic.
    name = "offset[@epoch]"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Position:
        offset, _, epoch = value.partition("@")
        if not (offset.isascii() and offset.isdigit() and len(offset) < 19):
            self.fail(f"{value!r} is no position; write one like 7, or 7@5f0c1e9a77b2", param, ctx)
        return Position(epoch, int(offset))


class Printer:
    """A printer collects lines until it is flushed or its buffer is full."""

    def __init__(self, as_json: bool, verbose: bool, null: bool) -> None:
        if sys.stdout is None:
            raise click.UsageError("stdout is closed")
        self._as_json, self._verbose, self._end = as_json, verbose, b"\0" if null else b"\n"
        self._on_terminal = sys.stdout.isatty()
        self._output = bytearray()

    def message(self, message: LoggedMessage) -> None:
        if self._as_json:
            self.line(as_json(message, _LOGGED_FIELDS))
            return
        data = for_terminal(message.data) if self._on_terminal else message.data
        self.line(
            b"%b\t%b" % (address(message.topic, message.route_key).encode(), data) if self._verbose else data
        )

    def line(self, line: bytes) -> None:
        self._output += line + self._end
        if len(self._output) >= WRITE_BYTES:
            self.flush()

    def flush(self) -> None:
        write(self._output)


def address(topic: str, route_key: str | None) -> str:
    return printable(f"{topic}/{route_key}" if route_key else topic)


def write(output: bytearray) -> None:
    """Write all of `output` to stdout without buffering, and leave it empty."""
    try:
        while output:
            del output[: os.write(sys.stdout.fileno(), output)]
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"cannot write to stdout: {error.strerror}") from None


def for_terminal(data: bytes) -> bytes:
    return "\t".join(map(printable, data.decode(errors="backslashreplace").split("\t"))).encode()


def as_json(message: StoredMessage, names: Iterable[str]) -> bytes:
    fields: dict[str, Any] = {name: getattr(message, name) for name in names}
    if isinstance(fields["payload"], bytes):
        fields |= {"payload": base64.b64encode(fields["payload"]).decode(), "encoding": "base64"}
    return json.dumps(fields, default=to_builtins).encode()
