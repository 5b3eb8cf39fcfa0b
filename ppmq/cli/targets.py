"""The operator's verbs use these to name a queue, to complete that name, and to ask before they destroy."""

import contextlib
import re
import sys
from collections.abc import Callable
from typing import Any

import click

from ppmq.cli.options import printable
from ppmq.client.sync.client import Client, connect
from ppmq.config.errors import did_you_mean
from ppmq.protocol.errors import Error, quoted

Stats = dict[str, Any]
Counts = dict[str, int]
Verb = Callable[..., None]

_COMPLETIONS = 1000
# Only plain names are completed, because publishers may choose names. Bash would put any other into the
# command line as code, and fish would cut it short.
_PLAIN_NAME = re.compile(r"[\w./:@=-]+")


def complete_topic(ctx: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    return [
        name for name in _topics_to_complete(ctx) if name.startswith(prefix) and _PLAIN_NAME.fullmatch(name)
    ]


def complete_subscriber(ctx: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    topics = (
        topic for name, topic in _topics_to_complete(ctx).items() if ctx.params.get("topic") in (None, name)
    )
    names = {name for topic in topics for name in topic["subscribers"]}
    return sorted(name for name in names if name.startswith(prefix) and _PLAIN_NAME.fullmatch(name))


def _topics_to_complete(ctx: click.Context) -> Stats:
    given = ctx.params.get
    with contextlib.suppress(Error), connect(given("socket"), config=given("config"), timeout=1) as mq:
        return dict(mq.request("STATS", overview=True, limit=_COMPLETIONS)["topics"])
    return {}


def queue_arguments(verb: Verb) -> Verb:
    """Add the arguments TOPIC [SUBSCRIBER]."""
    verb = click.argument("subscriber", required=False, shell_complete=complete_subscriber)(verb)
    return click.argument("topic", shell_complete=complete_topic)(verb)


def name_arguments(verb: Verb) -> Verb:
    """Add the arguments [TOPIC] [SUBSCRIBER] and the option --subscriber. Pass all three to `names`."""
    verb = click.option(
        "--subscriber",
        "lone_subscriber",
        metavar="NAME",
        shell_complete=complete_subscriber,
        help="Name a subscriber without a topic.",
    )(verb)
    verb = click.argument("subscriber", required=False, shell_complete=complete_subscriber)(verb)
    return click.argument("topic", required=False, shell_complete=complete_topic)(verb)


def names(topic: str | None, subscriber: str | None, lone_subscriber: str | None) -> dict[str, str | None]:
    """Return the names as a frame's fields.

    An empty name, as from an unset shell variable, is refused, because it would widen what is meant.
    """
    if "" in (topic, subscriber, lone_subscriber):
        raise click.UsageError("a name is empty")
    if subscriber and lone_subscriber:
        raise click.UsageError("name the subscriber once")
    if not (topic or lone_subscriber):
        raise click.UsageError("name a TOPIC, or a --subscriber")
    return {"topic": topic, "subscriber": subscriber or lone_subscriber}


yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask.")


def topic_stats(mq: Client, name: str) -> Stats:
    if not name or "+" in name or "#" in name:
        raise click.UsageError(f"{quoted(name)} is not the name of one topic")
    found: Stats | None = mq.request("STATS", topic=name, limit=1)["topics"].get(name)
    if found is None:
        others = mq.request("STATS", overview=True, limit=_COMPLETIONS)["topics"]
        raise Error(f"there is no topic {quoted(name)}{did_you_mean(name, others)}")
    return found


def choose(topic_name: str, topic: Stats, subscriber: str | None) -> str:
    """Return the subscriber that was named, or else the topic's only one."""
    queues = topic["subscribers"]
    if subscriber is None and len(queues) > 1:
        choices = ", ".join(map(quoted, sorted(queues)[:10]))
        raise click.UsageError(f"topic {quoted(topic_name)} has several subscribers; name one: {choices}")
    if subscriber is None and queues:
        return str(next(iter(queues)))
    if subscriber is None or subscriber not in queues:
        which = "" if subscriber is None else f" {quoted(subscriber)}{did_you_mean(subscriber, queues)}"
        raise Error(f"topic {quoted(topic_name)} has no subscriber{which}")
    return subscriber


def queue_name(topic: str, subscriber: str) -> str:
    return printable(f"{topic} -> {subscriber or '(none yet)'}")


def confirm(describe: Callable[[Counts], str], counts: Counts, recount: Callable[[], Counts]) -> Counts:
    """Ask for confirmation, and again if there is more to lose by then. Return the latest counts."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise click.UsageError(f"This would {describe(counts)}. Pass --yes to do so.")
    _ask(f"This will {describe(counts)}.")
    latest = recount()
    if all(latest[kind] <= count for kind, count in counts.items()):
        return latest
    _ask(f"More have come. This will {describe(latest)}, and any that come before you answer.")
    return recount()


def _ask(warning: str) -> None:
    if not click.confirm(f"{warning} Go on?", err=True):
        raise Error("nothing was changed")
