"""The commands of those who follow topics live."""

from ppmq.engine.commands.read import check_position, check_readable, check_unmade
from ppmq.engine.commands.request import Reply, Request, Step
from ppmq.engine.core.client import WatchOptions
from ppmq.engine.watch import system_topics
from ppmq.protocol.addresses import BUILT_IN_TOPIC, is_literal, overlaps
from ppmq.protocol.errors import Code, Refused, quoted

_FILTER_LEVELS = 32  # Each level of a filter is a node in memory.


def watch(request: Request) -> Step:
    frame, access, state = request.frame, request.access, request.state
    name, route = request.filter("topic") or request.text("topic"), request.filter("route") or "#"
    if name.startswith("$") and name != BUILT_IN_TOPIC:
        return _watch_system_topic(request, name)
    options = WatchOptions(name, route, frame.retained, frame.delta, frame.presence, request.info())
    limit = state.settings.limits.watches
    if (name, route) not in request.client.watches and state.watchers.index.count >= limit:
        raise Refused(Code.TOO_LARGE, f"there are {limit} watches, which is the limit (Limits.Watches)")
    if route.count("/") >= _FILTER_LEVELS or (name.count("/") >= _FILTER_LEVELS and not is_literal(name)):
        raise Refused(Code.TOO_LARGE, f"a filter has more than {_FILTER_LEVELS} levels; end it with #")
    if frame.since and frame.retained:
        raise Refused(Code.INVALID, "give retained or since, not both: no log has the removals")
    if not is_literal(name):
        whole = name if name.endswith("#") else f"{name}/#"
        access.require(any(overlaps(f, whole) for f in access.subscribe or ()), f"watch {quoted(name)}")
        if frame.since:
            raise Refused(Code.INVALID, "since needs one exact topic, not a filter")
        return lambda: _watch_filter(request, options)
    access.require(access.reads_some(name), f"watch {quoted(name)}")
    is_ordinary = name != BUILT_IN_TOPIC  # Only MQTT makes the built-in topic, when it needs it.
    found = request.catalog.topics.get(name) or (request.live_topic() if is_ordinary else None)
    if found is None:
        check_unmade(name, frame.since)
    elif frame.since:
        found.history.expire()
        check_position(found, frame.since, found.history.first(), "its history starts at")

    if options.presence:
        request.check_reply_room(state.watchers.presence.reply_bytes(name))

    # One who may only read makes no topic, which would take a name, room and a place under Limits.Topics.
    may_make = is_ordinary and (access.admin or access.reaches(access.publish, name))

    def step() -> Reply:
        topic = found or (request.catalog.auto_create(name) if may_make else None)
        epoch, last_offset = (topic.log.state.epoch, topic.log.state.last_offset) if topic else ("", 0)
        begun = state.watchers.watch(request.client, options)
        if frame.since and frame.since.offset < last_offset:
            state.watchers.index.leave_behind(begun, name, epoch, frame.since.offset)
        reply: Reply = {"epoch": epoch, "offset": last_offset}
        if options.presence:
            reply["clients"] = state.watchers.presence.clients(name, but=request.client)
        return reply

    return step


def unwatch(request: Request) -> Step:
    name, route, client = request.text("topic"), request.optional("route"), request.client

    def step() -> None:
        request.state.system_topics.unwatch(client, name)
        request.state.watchers.unwatch(client, name, route)

    return step


def presence(request: Request) -> Step:
    name = request.new_name("topic")
    check_readable(request, name)
    request.check_reply_room(request.state.watchers.presence.reply_bytes(name))
    return lambda: {"clients": request.state.watchers.presence.clients(name)}


def forget(request: Request) -> Step:
    request.require_admin()
    topic = request.topic()
    return lambda: topic.history.drop_to(topic.log.state.last_offset)


def control(request: Request) -> Step:
    request.require_admin()
    payload, node, host = request.frame.payload, request.optional("node"), request.state.host
    if payload is None:
        raise Refused(Code.INVALID, "payload is missing")
    if len(payload.encode()) > (limit_bytes := request.state.settings.limits.payload_bytes):
        raise Refused(Code.TOO_LARGE, f"payload has more than {limit_bytes} bytes, which is the limit")
    if node and node not in host.nodes():
        raise Refused(
            Code.INVALID, f"there is no node {quoted(node)}, only {', '.join(map(quoted, host.nodes()))}"
        )
    relayed_by = "" if node == host.nodes()[0] else node or None
    return lambda: request.state.system_topics.control(payload, relayed_by)


def _watch_filter(request: Request, options: WatchOptions) -> None:
    request.state.watchers.watch(request.client, options)


def _watch_system_topic(request: Request, name: str) -> Step:
    request.access.require(request.access.may_read(name), f"watch {quoted(name)}")
    if name not in system_topics.NAMES:
        known = ", ".join(system_topics.NAMES)
        raise Refused(Code.UNKNOWN_TOPIC, f"there is no topic {quoted(name)}; the daemon's are {known}")
    if request.frame.since or request.frame.retained or request.frame.presence:
        raise Refused(
            Code.INVALID, f"{quoted(name)} keeps nothing, so it takes no since, retained or presence"
        )
    return lambda: request.state.system_topics.watch(request.client, name)
