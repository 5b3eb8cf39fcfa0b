"""What pipelines ask of the daemon: to keep their health, to move a cursor back, and a topic's limits."""

from msgspec import Struct, convert, structs

from ppmq.engine.commands.read import check_position, own_cursor
from ppmq.engine.commands.request import Reply, Request, Step
from ppmq.engine.core import keys
from ppmq.engine.core.access import Access
from ppmq.engine.core.ttl_store import ttl_key
from ppmq.engine.log.cursors import Cursor
from ppmq.engine.state import State
from ppmq.engine.topics.topic import Topic
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.frames import Position
from ppmq.protocol.health import COUNTS, REPORT_EVERY_S, Health
from ppmq.protocol.limits import SECOND_NS
from ppmq.protocol.times import format_instant

_KEPT_NS = 90 * 86_400 * SECOND_NS
_SILENCE_NS = 3 * REPORT_EVERY_S * SECOND_NS  # A running pipeline that is silent for so long is down.


class _Report(Struct, array_like=True):
    time_ns: int
    health: Health


def report(request: Request) -> Step:
    (topic, name, _), health, state = own_cursor(request), request.frame.health, request.state
    if name not in topic.cursors.configured:
        raise Refused(Code.INVALID, f"the daemon's config has no pipeline {quoted(name)} on this topic")

    def step() -> Reply:
        last = _last_report(state, topic, name)
        if health:
            with state.context.writes.lazy:  # A report that a crash loses is soon made again.
                new = _Report(state.context.wall.now_ns(), _following(last.health, health))
                state.ttl_store.put(_key(topic, name), new, _KEPT_NS)
        return {"state": _state(state, last), "place": last.health.place}

    return step


def rewind(request: Request) -> Step:
    request.require_admin()
    (topic, name, cursor), offset = own_cursor(request), request.number("offset")
    if offset is None:
        raise Refused(Code.INVALID, "offset is missing")
    position = Position(offset=offset, epoch=request.frame.epoch)
    check_position(topic, position, topic.log.contiguous_from(), "its log is whole from")

    def step() -> None:
        if not request.frame.dry_run:
            # A cursor only advances, so it is replaced by one that stands before every offset.
            topic.cursors.by_name[name] = anew = Cursor(-1, cursor.owner, cursor.lost)
            topic.cursors.advance(anew, offset)
            request.log_action(f"to offset {offset}")

    return step


def limits(request: Request) -> Step:
    name, access = request.text("topic"), request.access
    access.require(access.admin or access.reaches(access.publish, name), f"publish to {quoted(name)}")
    topic = request.live_topic()
    settings = topic.settings if topic else request.catalog.topics.auto_create_settings(name)
    return lambda: {"max_queued": settings.max_queued, "max_bytes": settings.max_bytes}


def health_of(state: State, topic: Topic, name: str, reader: Access) -> Reply:
    """Return a pipeline's part of STATS. An error may quote a payload, so only a reader gets its text."""
    last = _last_report(state, topic, name)
    health = last.health
    sources = next((each.sources for each in state.settings.pipelines if each.name == name), ())
    may_read = set(health.topics) <= set(sources) and all(map(reader.reads_all, sources))
    times = {"reported": last.time_ns, "last_batch": health.last_batch_ns, "error_time": health.error_ns}
    return {
        "state": _state(state, last),
        **{field: format_instant(time_ns) if time_ns else None for field, time_ns in times.items()},
        "error": health.error if may_read else None,
        **{count: getattr(health, count) for count in COUNTS},
    }


def trouble(name: str, health: Reply) -> str | None:
    if health["state"] == "failed":
        return f"pipeline {quoted(name)} has failed" + (f": {health['error']}" if health["error"] else "")
    if health["state"] == "down":
        return f"pipeline {quoted(name)} is down: its process has stopped reporting"
    return None


def _following(last: Health, new: Health) -> Health:
    """A new process does not know when the last batch was, nor the last error, so those stay."""
    if new.error is None:
        topics = last.topics if last.error else new.topics
        new = structs.replace(new, error=last.error, error_ns=last.error_ns, topics=topics)
    return structs.replace(new, last_batch_ns=new.last_batch_ns or last.last_batch_ns)


def _state(state: State, last: _Report) -> str:
    is_silent = state.context.wall.now_ns() - last.time_ns > _SILENCE_NS
    return "down" if is_silent and last.health.state in ("starting", "running") else last.health.state


def _last_report(state: State, topic: Topic, name: str) -> _Report:
    stored = state.ttl_store.get(_key(topic, name))
    return convert(stored, _Report) if stored else _Report(0, Health("stopped"))


def _key(topic: Topic, name: str) -> bytes:
    return ttl_key(keys.HEALTH, topic.id, name)
