"""`ppmq peek`, `dead`, `redrive` and `purge` list or change the messages of one queue."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

import click
from msgspec import convert

from ppmq.cli import printing, targets
from ppmq.cli.options import endpoint_options, json_option, printable, reach
from ppmq.cli.progress import working
from ppmq.cli.tables import Figure, Row, age, counted, moment, show, table
from ppmq.cli.targets import Verb, queue_arguments, yes_option
from ppmq.client.core.commands import PAGE_MESSAGES
from ppmq.client.endpoint import Endpoint
from ppmq.client.messages import Fields as WireMessage
from ppmq.client.messages import StoredMessage
from ppmq.client.sync.client import Client

_SHOWN_CHARACTERS = 60
_SHOWN_DETAILS = 3
_JSON_FIELDS = (
    *("topic", "offset", "time", "key", "payload", "priority", "attempt", "due", "reason", "expires"),
    *("route_key", "tags", "idempotency_key", "retain", "publisher", "detail", "order_key"),
)

Fields = dict[str, Any]

_limit_option = click.option(
    "--limit", type=click.IntRange(1), default=20, show_default=True, help="List at most this many."
)


def _selecting(verb: Verb) -> Verb:
    for option in (
        endpoint_options,
        json_option,
        click.option(
            "--offset", "offsets", type=click.IntRange(1), metavar="N", multiple=True, help="Only this one."
        ),
        click.option("--key", "keys", metavar="KEY", multiple=True, help="Only those with this key."),
        queue_arguments,
    ):
        verb = option(verb)
    return verb


@click.command()
@_limit_option
@_selecting
def peek(**arguments: Any) -> None:
    """List a queue's waiting and delayed messages, next first, and leave them there.

    SUBSCRIBER may be left out if the topic has only one. --json prints whole payloads.

    \b
    Examples:
      ppmq peek filescan scanner --limit 5
      ppmq peek filescan --key /srv/a.php --json
    """
    _list("PEEK", **arguments)


@click.command()
@_limit_option
@_selecting
def dead(**arguments: Any) -> None:
    """List a queue's dead letters, and why each one died.

    \b
    Examples:
      ppmq dead filescan scanner
      ppmq dead filescan scanner --limit 1000 --json > dead.jsonl
    """
    _list("DEAD", **arguments)


@click.command()
@click.option("--limit", type=click.IntRange(1), help="Requeue at most this many.")
@_selecting
def redrive(
    endpoint: Endpoint,
    topic: str,
    subscriber: str | None,
    keys: tuple[str, ...],
    offsets: tuple[int, ...],
    limit: int | None,
    as_json: bool,
) -> None:
    """Requeue dead letters, with their attempts afresh.

    \b
    Examples:
      ppmq redrive filescan scanner --limit 1
      ppmq redrive filescan scanner
    """
    with reach(endpoint, timeout=None) as mq, working("Requeueing"):
        queue = _selection(mq, topic, subscriber, keys, offsets)
        count = mq.request("REDRIVE", **queue, limit=limit)["count"]
    show(json.dumps({"count": count}) if as_json else f"Requeued {counted(count, 'dead letter')}.")


@click.command()
@click.option("--dead", "of_dead", is_flag=True, help="Drop dead letters instead.")
@click.option("--limit", type=click.IntRange(1), help="Drop at most this many, next first.")
@yes_option
@_selecting
def purge(
    endpoint: Endpoint,
    topic: str,
    subscriber: str | None,
    keys: tuple[str, ...],
    offsets: tuple[int, ...],
    of_dead: bool,
    limit: int | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Drop a queue's waiting and delayed messages, for good. It says how many, and asks.

    Those in flight stay, and so does whatever is published after the count.

    \b
    Examples:
      ppmq purge filescan scanner
      ppmq purge filescan scanner --key /srv/a.php --yes
      ppmq purge filescan scanner --dead
    """
    noun = "dead letter" if of_dead else "message"
    with reach(endpoint, timeout=None) as mq:
        before = targets.topic_stats(mq, topic)
        subscriber = targets.choose(topic, before, subscriber)
        queue, name = _selection(mq, topic, subscriber, keys, offsets), targets.queue_name(topic, subscriber)

        def to_drop(stats: targets.Stats) -> targets.Counts:
            counts = stats["subscribers"][targets.choose(topic, stats, subscriber)]
            if queue["keys"]:
                count = sum(1 for _ in _messages(mq, "DEAD" if of_dead else "PEEK", queue, limit))
            elif of_dead:
                count = counts["dead"]
            else:
                spared = counts["enqueued"] - before["subscribers"][subscriber]["enqueued"]
                count = counts["ready"] + counts["delayed"] - spared
            return {noun: min(count, limit or count)}

        if count := (counts := to_drop(before))[noun]:
            if not yes:
                targets.confirm(
                    lambda counts: f"drop {counted(counts[noun], noun)} of {name}",
                    counts,
                    lambda: to_drop(targets.topic_stats(mq, topic)),
                )
            bounds = {"limit": limit, "offset": before["offset"], "epoch": before["epoch"]}
            with working("Dropping"):
                count = mq.request("PURGE", **queue, **bounds, dead=of_dead)["count"]
    show(json.dumps({"count": count}) if as_json else f"Dropped {counted(count, noun)}.")


def _selection(
    mq: Client, topic: str, subscriber: str | None, keys: tuple[str, ...], offsets: tuple[int, ...]
) -> Fields:
    """Return the fields that select the messages. Naming the subscriber avoids STATS, which needs Monitor."""
    if subscriber is None:
        subscriber = targets.choose(topic, targets.topic_stats(mq, topic), None)
    return {"topic": topic, "subscriber": subscriber, "keys": [*keys, *offsets] or None}


def _messages(mq: Client, command: str, queue: Fields, limit: int | None) -> Iterator[Fields]:
    def listed() -> Iterator[Fields]:
        reply: Fields = {"next": None}
        while "next" in reply:
            reply = mq.request(
                command, **queue, limit=min(limit or PAGE_MESSAGES, PAGE_MESSAGES), after=reply["next"]
            )
            yield from reply["messages"]

    return islice(listed(), limit)


def _list(
    command: str,
    endpoint: Endpoint,
    topic: str,
    subscriber: str | None,
    keys: tuple[str, ...],
    offsets: tuple[int, ...],
    limit: int,
    as_json: bool,
) -> None:
    with reach(endpoint, timeout=None) as mq:
        queue = _selection(mq, topic, subscriber, keys, offsets)
        messages = _messages(mq, command, queue, limit + 1)
        if as_json:
            for message in islice(messages, limit):
                click.echo(
                    printing.as_json(StoredMessage(topic, convert(message, WireMessage)), _JSON_FIELDS)
                )
        else:
            details: dict[str, int] = {}  # Each traceback has the offset of its first message.
            _show_table(command, [_row(command, _noted(m, details)) for m in islice(messages, limit)])
            for detail, offset in islice(details.items(), _SHOWN_DETAILS if command == "DEAD" else 0):
                click.echo("\n  ".join([f"\nOffset {offset}:", *map(printable, detail.split("\n"))]))
        if next(messages, None):
            click.echo("There are more; raise --limit.", err=True)


def _noted(message: Fields, details: dict[str, int]) -> Fields:
    if "Detail" in message:
        details.setdefault(message["Detail"], message["Offset"])
    return message


def _show_table(command: str, rows: list[Row]) -> None:
    heads = ("offset", "key", "priority", "age", "attempt", "reason" if command == "DEAD" else "state")
    nothing = "There are no dead letters." if command == "DEAD" else "Nothing is waiting."
    show(table((*heads, "payload"), rows) or nothing)


def _row(command: str, message: Fields) -> Row:
    if command == "DEAD":
        state = _cut(message.get("Reason") or "")
    else:
        state = f"delayed until {moment(message['Due'])}" if "Due" in message else "ready"
    payload = ("base64:" if message.get("Encoding") else "") + message["Payload"]
    key, priority = message.get("GivenKey") or message["Key"], message.get("Priority", 0)
    offset, attempt = Figure(message["Offset"]), message.get("Attempt", 1)
    return offset, key, priority, age(message["Time"]), attempt, state, _cut(payload)


def _cut(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[: _SHOWN_CHARACTERS - 3]}..."
