"""`ppmq sub` prints a subscriber's messages or gives them to a program, and acknowledges them."""

import contextlib
import math
import signal
import sys
from collections.abc import Callable
from typing import Any

import click

from ppmq.cli import printing
from ppmq.cli.options import Duration, endpoint_options, json_option, reach
from ppmq.client.endpoint import Endpoint
from ppmq.client.sync.streams import Message, Subscription

_USUAL_BATCH = 50
_FIELDS = ("topic", "offset", "key", "payload", "priority", "attempt", "route_key", "tags")


class _Sub(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Give all words after --exec to the program, even those that look like options."""
        if "--exec" in args[:-1]:
            at = args.index("--exec")
            args = args[:at] + [f"--exec={word}" for word in args[at + 1 + (args[at + 1] == "--") :]]
            if len(args) == at:
                args.append("--exec")  # This makes click say that the command is missing.
        return super().parse_args(ctx, args)


@click.command("sub", cls=_Sub)
@click.argument("topic")
@click.option("--as", "subscriber", required=True, metavar="SUBSCRIBER", help="Whose queue to read.")
@click.option("--count", type=click.IntRange(0), metavar="N", help="Exit after this many messages.")
@printing.null_option
@json_option
@click.option(
    "--exec",
    "program",
    multiple=True,
    metavar="COMMAND...",
    help="Run it for each message, with the payload on stdin. Status 0 acknowledges, 65 rejects, and any "
    "other retries. This option comes last.",
)
@click.option("--concurrency", type=click.IntRange(1), metavar="N", help="With --exec: run so many at once.")
@click.option("--timeout", type=Duration(), help="With --exec: kill a command that runs longer, and retry.")
@click.option("--idle", type=Duration(), help="With --exec: exit after so long without a message.")
@endpoint_options
def command(
    endpoint: Endpoint,
    topic: str,
    subscriber: str,
    count: int | None,
    null: bool,
    as_json: bool,
    program: tuple[str, ...],
    **limits: Any,
) -> None:
    """Print each payload on a line, and then acknowledge it. It waits out a restart of the daemon.

    \b
    Examples:
      ppmq sub filescan --as scanner --count 10
    """
    if program:
        if null or as_json:
            raise click.UsageError("-0 and --json are for printing; --exec gives the payload as it is")
        from ppmq.cli.worker import run_for_each  # Printing needs none of the worker's imports.

        run_for_each(program, endpoint, topic, subscriber, count, **limits)
        return
    for name, value in limits.items():
        if value is not None:
            raise click.UsageError(f"--{name} needs --exec")
    if sys.stdout is None:
        raise click.UsageError("stdout is closed, so the messages would be lost")
    show = _as_json if as_json else _for_terminal if sys.stdout.isatty() else _as_it_is
    window = count if count is not None and count < _USUAL_BATCH else None
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # `closing` hides any exception from the client, so a message that could not be printed loses no attempt.
    with contextlib.closing(reach(endpoint, timeout=None)) as mq:
        subscription = mq.subscribe(topic, subscriber, max_in_flight=window)
        _print_all(subscription, math.inf if count is None else count, show, b"\0" if null else b"\n")


def _print_all(subscription: Subscription, left: float, show: Callable[[Message], bytes], end: bytes) -> None:
    while left:
        messages: list[Message] = []
        output = bytearray()
        while len(messages) < left and len(output) < printing.WRITE_BYTES:
            message = subscription.get(0 if messages else None)
            if message is None:
                break
            messages.append(message)
            output += show(message) + end
        printing.write(output)  # This is unbuffered, so no message is acked before it is written.
        for message in messages:
            message.ack()
        left -= len(messages)


def _as_it_is(message: Message) -> bytes:
    return message.data


def _for_terminal(message: Message) -> bytes:
    return printing.for_terminal(message.data)


def _as_json(message: Message) -> bytes:
    return printing.as_json(message, _FIELDS)
