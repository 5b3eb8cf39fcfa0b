"""`ppmq watch` follows topics live."""

import json
import math
import signal
import sys

import click
from msgspec import to_builtins

from ppmq.cli.options import endpoint_options, json_option, printable, reach
from ppmq.cli.printing import Printer, Since, address, null_option, route_option, verbose_option
from ppmq.client.endpoint import Endpoint
from ppmq.client.events import Event, Joined, Left, Listed, LoggedMessage, Lost, Position, Removed


@click.command("watch")
@click.argument("topic")
@click.option("--since", type=Since(), help="First print what followed this position.")
@click.option("--retained", is_flag=True, help="First print the current values, and later tell of removals.")
@click.option("--once", is_flag=True, help="With --retained: exit after the current values.")
@click.option("--count", type=click.IntRange(0), metavar="N", help="Exit after this many messages.")
@click.option("--presence", is_flag=True, help="Tell who else watches, joins and leaves.")
@click.option("--info", metavar="TEXT", help="What others are told of this watcher.")
@click.option("--delta", is_flag=True, help="Have payloads travel as differences.")
@route_option
@verbose_option
@null_option
@json_option
@endpoint_options
def command(
    endpoint: Endpoint,
    topic: str,
    since: Position | None,
    retained: bool,
    once: bool,
    count: int | None,
    presence: bool,
    info: str | None,
    delta: bool,
    route: str,
    verbose: bool,
    null: bool,
    as_json: bool,
) -> None:
    """Print each payload on a line as it is published. TOPIC may be a filter, such as 'chat/+'.

    It waits out a restart of the daemon. Other news, such as a loss, goes to stderr, unless with --json.

    \b
    Examples:
      ppmq watch 'chat/+' -v
    """
    if once and not retained:
        raise click.UsageError("--once needs --retained")
    if retained and since:
        raise click.UsageError("give --retained or --since, not both")
    printer, left = Printer(as_json, verbose, null), math.inf if count is None else count
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with reach(endpoint, timeout=None) as mq:
        watch = mq.watch(
            topic, route=route, since=since, retained=retained, delta=delta, presence=presence, info=info
        )
        while left:
            if (event := watch.get(0)) is None:
                printer.flush()
                event = next(watch)
            if isinstance(event, LoggedMessage):
                printer.message(event)
                left -= 1
            elif once and isinstance(event, Listed):
                break
            elif as_json:
                printer.line(
                    json.dumps({"event": type(event).__name__.lower(), **to_builtins(event)}).encode()
                )
            elif news := _in_words(event):
                printer.flush()
                click.echo(f"ppmq: {printable(news)}", err=True)
        printer.flush()


def _in_words(event: Event) -> str | None:
    match event:
        case Lost(topic):
            return f"lost the position in {topic}: something may be missing here"
        case Removed(topic, route_key, reason):
            return f"{reason}: {address(topic, route_key)}"
        case Joined(topic, who) | Left(topic, who):
            info = "" if who.info is None else json.dumps(who.info, ensure_ascii=False)
            return f"{type(event).__name__.lower()} {topic}: " + " ".join(
                filter(None, (who.client, who.user, info))
            )
    return None
