"""SESSIONS and END, which list and end MQTT's sessions, and BRIDGE, by which a bridge says how it fares."""

from heapq import nsmallest
from typing import TYPE_CHECKING

from msgspec import ValidationError, convert

from ppmq.config.bridges import BRIDGE_PREFIX
from ppmq.engine.commands.request import LongReply, Reply, Request, Step
from ppmq.engine.core.context import SLICE
from ppmq.protocol.errors import Code, Refused, quoted

if TYPE_CHECKING:
    from ppmq.engine.mqtt_sessions.registry import Sessions

_PAGE_SESSIONS = 1000


def list_sessions(request: Request) -> Step:
    access = request.access
    access.require(access.monitor or access.admin, "use SESSIONS, which needs Monitor")
    sessions, after = _sessions(request), request.optional("after") or ""
    limit = min(request.number("limit") or _PAGE_SESSIONS, _PAGE_SESSIONS)

    def step() -> LongReply:
        client_ids = nsmallest(limit + 1, (client_id for client_id in sessions.by_id if client_id > after))
        listed: Reply = {}
        for count, client_id in enumerate(client_ids[:limit], 1):
            if session := sessions.by_id.get(client_id):
                listed[client_id] = sessions.describe(session)
            if not count % SLICE:
                yield
        return {"sessions": listed} | ({"next": client_ids[limit - 1]} if len(client_ids) > limit else {})

    return step


def end(request: Request) -> Step:
    request.require_admin()
    sessions, client_id = _sessions(request), request.text("client")
    if (session := sessions.by_id.get(client_id)) is None:
        raise Refused(Code.UNKNOWN_SUBSCRIBER, f"there is no MQTT session {quoted(client_id)}")

    def step() -> Reply:
        count = sessions.end(session)
        request.log_action(f"MQTT session {quoted(client_id)}, with {count} messages")
        return {"purged": count}

    return step


def bridge(request: Request) -> Step:
    from ppmq.engine.mqtt_sessions.bridges import BridgeReport

    request.require_admin()
    name, sessions = request.text("client"), request.state.sessions
    if sessions is None or (client_id := BRIDGE_PREFIX + name) not in sessions.acl.bridges:
        raise Refused(
            Code.UNKNOWN_SUBSCRIBER,
            f"the daemon has no bridge {quoted(name)}; restart it, or if it has others, reload it",
        )
    if (runner := sessions.bridges.runner(client_id)) and runner is not request.client:
        raise Refused(Code.CONFLICT, f"bridge {quoted(name)} is already run by {runner.who()}")
    try:
        report = convert(request.info() or {}, BridgeReport)
    except ValidationError as error:
        raise Refused(Code.INVALID, f"info: {error}") from None

    def step() -> Reply:
        sessions.bridges.report(client_id, request.client, report)
        return {"epoch": sessions.router.log.log.state.epoch}

    return step


def _sessions(request: Request) -> "Sessions":
    if request.state.sessions is None:
        raise Refused(Code.INVALID, "the daemon serves no MQTT; its config has no Mqtt, Http or Bridges")
    return request.state.sessions
