"""`ppmq history` prints the messages that a topic has kept."""

import click

from ppmq.cli.options import endpoint_options, json_option, reach
from ppmq.cli.printing import Printer, Since, null_option, route_option, verbose_option
from ppmq.client.endpoint import Endpoint
from ppmq.client.events import Position


@click.command("history")
@click.argument("topic")
@click.option("--since", type=Since(), help="Start after this position; with --reverse, before it.")
@click.option("--limit", type=click.IntRange(0), metavar="N", help="At most this many messages.")
@click.option("--reverse", is_flag=True, help="The newest first.")
@route_option
@verbose_option
@null_option
@json_option
@endpoint_options
def command(
    endpoint: Endpoint,
    topic: str,
    since: Position | None,
    limit: int | None,
    reverse: bool,
    route: str,
    verbose: bool,
    null: bool,
    as_json: bool,
) -> None:
    """Print each payload of the topic's History on a line, the oldest first.

    \b
    Examples:
      ppmq history chat/red --reverse --limit 10
    """
    printer = Printer(as_json, verbose, null)
    with reach(endpoint, timeout=30) as mq:
        try:
            for message in mq.history(topic, route=route, since=since, limit=limit, reverse=reverse):
                printer.message(message)
        finally:
            printer.flush()
