"""`ppmq sessions` lists MQTT's sessions, and `ppmq sessions end` ends one."""

import json
from typing import Any

import click
from rich.filesize import decimal

from ppmq.cli.options import endpoint_options, json_option, printable, reach
from ppmq.cli.tables import Figure, Row, counted, show, span, table
from ppmq.client.endpoint import Endpoint

_HEADS = ("client", "user", "state", "queued", "size", "in_flight", "dropped", "expires", "subscriptions")


@click.group("sessions", invoke_without_command=True)
@json_option
@endpoint_options
def command(endpoint: Endpoint, as_json: bool) -> None:
    """List the MQTT sessions, with those that hold the most first.

    \b
    Examples:
      ppmq sessions
      ppmq sessions end tablet-7
    """
    context = click.get_current_context()
    if context.invoked_subcommand:
        # Options that stand before the word `end` count as its own.
        given = {name: value for name, value in context.params.items() if value}
        context.default_map = {context.invoked_subcommand: given}
        return
    sessions: dict[str, Any] = {}
    with reach(endpoint, timeout=30) as mq:
        reply: dict[str, Any] = {"next": None}
        while "next" in reply:
            reply = mq.request("SESSIONS", after=reply["next"])
            sessions |= reply["sessions"]
    if as_json:
        click.echo(json.dumps({"sessions": sessions}))
        return
    fullest = sorted(sessions.items(), key=lambda each: (-each[1]["bytes"], -_queued(each[1])))
    show(table(_HEADS, [_row(*each) for each in fullest]) or "There are no MQTT sessions.")


@command.command()
@click.argument("client_id", metavar="ID")
@json_option
@endpoint_options
def end(endpoint: Endpoint, client_id: str, as_json: bool) -> None:
    """End a session: disconnect its client, and drop its subscriptions and all that it holds.

    \b
    Examples:
      ppmq sessions end tablet-7
    """
    with reach(endpoint, timeout=30) as mq:
        reply = mq.request("END", client=client_id)
    done = f"{printable(client_id)}: ended, with {counted(reply['purged'], 'message')}"
    show(json.dumps(reply) if as_json else done)


def _queued(session: dict[str, Any]) -> int:
    return int(session["ready"] + session["delayed"] + session["in_flight"])


def _row(client_id: str, session: dict[str, Any]) -> Row:
    away_s, expiry_s, filters = session["away"], session["expiry"], session["filters"]
    if expiry_s is None:
        expires = "never"
    elif away_s is None:
        expires = f"{span(expiry_s)} after it leaves" if expiry_s else "when it leaves"
    else:
        expires = f"in {span(expiry_s - away_s)}"
    more = session["subscriptions"] - len(filters)
    return (
        *(client_id, session["user"], "connected" if away_s is None else f"away {span(away_s)}"),
        *(_queued(session), Figure(decimal(session["bytes"])), session["in_flight"], session["dropped"]),
        *(expires, " ".join(filters) + (f" and {more:,} more" if more else "")),
    )
