"""What the tests of history and watchers share."""

from msgspec import structs

from ppmq.config.options import topic_options
from ppmq.config.settings import Settings
from ppmq.engine.core.access import EVERYTHING, Access
from tests.engine.harness import EngineHarness


def with_pattern(store, limits=None, **options):
    """An engine whose topics under `chat/` are made by their first use, with these options."""
    pattern = structs.replace(topic_options("t", options), name="chat/+")
    more = {"limits": limits} if limits else {}
    return EngineHarness(Settings("unused.sock", "mem", patterns=(pattern,), **more), store)


def reader(*filters, deny=()):
    return Access("ann", subscribe=filters, deny=deny)


def watcher(harness, topic="t", access=EVERYTHING, **fields):
    caller = harness.connect(access)
    caller.reply = caller.ok(command="WATCH", topic=topic, **fields)
    return caller


def offsets(messages):
    return [message["Offset"] for message in messages]


def heard(caller):
    """Its frames so far, in short: a payload, or a tuple for any other news."""
    caller.harness.settle()
    news = []
    while caller.frames:
        frame = caller.frames.popleft()
        news += [message.get("Payload") for message in frame.get("messages", ())]
        news += [(gone["Reason"], gone["RouteKey"]) for gone in frame.get("removed", ())]
        news += [(event, frame[event]["info"]) for event in ("join", "leave") if event in frame]
        if "error" in frame:
            news.append((frame["error"]["code"], frame["topic"]))
        if frame.get("end"):
            news.append(("end", frame["topic"]))
    return news
