"""DECLARE and DELETE of a schedule, the publishing of its ticks, and its part of STATS."""

from collections.abc import Generator

from msgspec import Raw, json

from ppmq.config.options import schedule_options
from ppmq.engine.commands import publish
from ppmq.engine.commands.request import Reply, Request, Step
from ppmq.engine.core.access import Access
from ppmq.engine.core.client import Client
from ppmq.engine.schedules.schedule import Maker, Schedule
from ppmq.engine.state import State
from ppmq.protocol.addresses import matches
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.frames import Frame, Message
from ppmq.protocol.times import format_second

_CHECK_EFFORT = 1000
_SLICE_SCHEDULES = 50
_ENTRY_BYTES = 300  # A schedule takes about this much of the reply to STATS.


class _NoSink:
    """A schedule publishes as a client that asks for nothing, and so is sent nothing."""

    def has_room(self) -> bool:
        return False

    is_clear = keeps_up = has_room

    def send(self, frame: bytes) -> None:
        raise AssertionError("a schedule was sent a frame")


def declare(request: Request) -> Step:
    state, frame, name = request.state, request.frame, request.new_name("schedule")
    if frame.subscriber or frame.cursor:
        raise Refused(Code.INVALID, "a schedule is declared without a subscriber or a cursor")
    state.context.effort += _CHECK_EFFORT
    try:
        settings = schedule_options(name, frame.topic, frame.options or {})
    except ValueError as error:
        raise Refused(Code.INVALID, f"options: {error}") from None
    _, batch = publish.checked_batch(_tick(state, request.access, settings.topic, settings.message()))
    user, limit = request.access.user, state.settings.limits.schedules
    maker = Maker(user, state.host.has_password(user) and not request.access.by_certificate)
    if name in state.schedules.by_name:
        if (first_maker := _own(request)[1]).user != user:  # It stays its maker's when an admin changes it.
            maker, access = first_maker, state.schedules.access_of(first_maker)
            publish.checked_batch(_tick(state, access, settings.topic, settings.message()))
    elif len(state.schedules.by_name) >= limit:
        raise Refused(Code.TOO_LARGE, f"there are {limit} schedules, which is the limit (Limits.Schedules)")
    if not state.schedules.has_message(settings):
        state.publisher.check_room(None, batch)
    return lambda: _described(state.schedules.declare(settings, maker))


def deletion(request: Request) -> Step:
    frame, name = request.frame, request.text("schedule")
    if frame.topic or frame.subscriber or frame.cursor or frame.producer:
        raise Refused(Code.INVALID, "a schedule is deleted by its name alone")
    if name not in request.state.schedules.by_name:
        raise Refused(Code.UNKNOWN_SCHEDULE, f"there is no schedule {quoted(name)}")
    schedule, _ = _own(request)
    return lambda: request.state.schedules.delete(schedule)


def publish_tick(state: State, access: Access, topic: str, message: Message) -> None:
    """Publish as a client with these rights would, or raise Refused."""
    request = _tick(state, access, topic, message)
    publish.apply(request, publish.check(request))


def listing(request: Request, topics: str, limit: int | None) -> Generator[None, None, dict[str, Raw]]:
    """Describe the schedules whose topics match the filter."""
    listed: dict[str, Raw] = {}
    for count, schedule in enumerate(list(request.state.schedules.by_name.values()), 1):
        if len(listed) == limit:
            break
        if matches(topics, schedule.entry.topic):
            listed[schedule.name] = Raw(json.encode(_described(schedule)))
        if count % _SLICE_SCHEDULES == 0:
            yield
            yield from request.wait_for_reply_room(_ENTRY_BYTES * len(listed))
    return listed


def _tick(state: State, access: Access, topic: str, message: Message) -> Request:
    client = Client(_NoSink(), access)
    client.room_check = None  # Each try has a new client, so a check that was put off would never end.
    return Request(state, client, Frame(id=0, topic=topic, messages=[message]), 0)


def _own(request: Request) -> tuple[Schedule, Maker]:
    """Return the frame's schedule and its maker, if the client may change it."""
    schedule = request.state.schedules.by_name[request.text("schedule")]
    if (maker := schedule.entry.maker) is None:
        cause = f"the config file defines schedule {quoted(schedule.name)}; change it there"
        raise Refused(Code.CONFLICT, cause)
    request.access.require(
        request.access.owns(maker.user), f"change another's schedule {quoted(schedule.name)}"
    )
    return schedule, maker


def _described(schedule: Schedule) -> Reply:
    entry = schedule.entry
    try:
        next_tick = format_second(schedule.next_s())
    except ValueError:  # This host lacks the time zone, as its trouble says.
        next_tick = None
    return {
        "cron": entry.cron,
        "time_zone": entry.time_zone,
        "topic": entry.topic,
        "maker": entry.maker and entry.maker.user,
        "next": next_tick,
        "last": format_second(entry.last_s) if entry.last_s else None,
        "skipped": entry.skipped
        and dict(zip(("from", "until"), map(format_second, entry.skipped), strict=True)),
        "trouble": schedule.trouble,
    }
