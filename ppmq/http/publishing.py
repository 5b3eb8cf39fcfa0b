"""Serves POST /topics/NAME, which makes one frame of the body or of its lines."""

import re
from base64 import b64encode
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from contextlib import closing
from itertools import repeat
from typing import Any, cast

from aiohttp import hdrs, web

from ppmq.daemon.internal_request import Caller
from ppmq.daemon.logs import log
from ppmq.daemon.server import Daemon
from ppmq.engine.core.access import ANONYMOUS, Access
from ppmq.http import responses
from ppmq.http.body import Body
from ppmq.http.connection import HttpConnection
from ppmq.http.guard import Guard, unauthorized
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.fast_frame import FastMessage
from ppmq.protocol.frames import Frame, Message
from ppmq.protocol.limits import Limits

PATH = "/topics/{name:.+}"

_LINES = ("application/x-ndjson", "application/ndjson", "application/jsonl", "application/x-jsonlines")
_FIELDS = ("priority", "delay", "route_key", "order_key", "key")  # The query's names are those of a Message.
_BLANK_LINES = re.compile(rb"\n(?:[ \t\r]*+\n)++")
_PREFLIGHT = {
    "Access-Control-Allow-Headers": "Authorization, Content-Encoding, Content-Type, Idempotency-Key",
    "Access-Control-Max-Age": "600",
}


def routes(daemon: Daemon, guard: Guard) -> list[web.RouteDef]:
    async def preflight(request: web.Request) -> web.Response:
        guard.check_origin(request)
        return web.Response(status=204, headers=_PREFLIGHT | _readable_by_page(request))

    async def post(request: web.Request) -> web.Response:
        guard.check_origin(request)
        with HttpConnection.of(request).publishing():
            access = await guard.access(request)
            guard.check_origin(request, logged_in=access.user != ANONYMOUS)
            try:
                response = responses.of_reply(await _publish(request, daemon, access))
            except Refused as refusal:
                daemon.connections.refusals[refusal.code] += 1
                log.warning("refused a POST: %s", refusal)
                if refusal.code == Code.DENIED and access.user == ANONYMOUS:
                    refusal.__traceback__ = None  # aiohttp keeps errors in cycles, and this has the body.
                    # Many clients send their password only once they are asked for it.
                    raise unauthorized(refusal.message) from None
                response = responses.of_refusal(refusal)
        response.headers.update(_readable_by_page(request))
        return response

    return [web.post(PATH, post), web.options(PATH, preflight)]


def _readable_by_page(request: web.Request) -> dict[str, str]:
    origin = request.headers.get(hdrs.ORIGIN)
    return {"Access-Control-Allow-Origin": origin, "Vary": "Origin"} if origin else {}


async def _publish(request: web.Request, daemon: Daemon, access: Access) -> bytes:
    topic, limits = request.match_info["name"], daemon.engine_loop.settings.limits
    slot, has_lines = HttpConnection.of(request).info.slot, request.content_type in _LINES
    # Whoever may not publish here at all is refused before the body takes any memory.
    access.require(access.reaches(access.publish, topic), f"publish to {quoted(topic)}")
    fields = _fields(request, has_lines)
    receipt = request.headers.get("Idempotency-Key", "").encode(errors="backslashreplace").decode()
    if not slot.take(anonymous=access.user == ANONYMOUS):
        raise Refused(
            Code.UNAVAILABLE, f"{limits.connections} connections are open already (Limits.Connections)"
        )
    with closing(Body(request, daemon.budget, limits)) as body:
        data = await body.read()
        payloads = _lines(data, limits) if has_lines else [_decoded(data)]
        size_bytes = len(data) + len(payloads) * len(
            fields.get("route_key", "") + fields.get("order_key", "")
        )
        if has_lines and size_bytes > limits.frame_bytes:
            raise Refused(Code.TOO_LARGE, "with the query on each line, the body passes Limits.FrameBytes")
        del data
        frame = Frame(id=0, topic=topic, messages=_messages(payloads, fields), receipt=receipt or None)
        # A reload may have changed the rights while the body came.
        access = daemon.connections.authenticator.rights_now(access) or Access(access.user)
        return await daemon.ask(frame, Caller(slot.host, access), size_bytes)


def _fields(request: web.Request, has_lines: bool) -> dict[str, Any]:
    """Return the fields of a message that the query gives."""
    fields: dict[str, Any] = {}
    for name, value in request.query.items():
        if name not in _FIELDS or name in fields:
            raise Refused(
                Code.INVALID, f"the query has {quoted(name)}; it takes one each of {', '.join(_FIELDS)}"
            )
        fields[name] = value
    if has_lines and "key" in fields:
        raise Refused(Code.INVALID, "key names one message, so it does not go with lines")
    if "priority" in fields:
        if not re.fullmatch(r"[0-9]{1,9}", fields["priority"]):
            raise Refused(Code.INVALID, f"priority is {quoted(fields['priority'])}; it must be a number")
        fields["priority"] = int(fields["priority"])
    return {name: value for name, value in fields.items() if value}


def _lines(data: bytearray, limits: Limits) -> list[str | bytes]:
    """Return the lines that are not blank, without their ends. They are counted before any is made."""
    if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise Refused(Code.INVALID, "the lines are in UTF-16; save them as UTF-8")
    if data.startswith(BOM_UTF8):
        del data[: len(BOM_UTF8)]
    most = limits.frame_messages
    packed = _BLANK_LINES.sub(b"\n", data) if data.count(b"\n") > most else data
    if b"\r" in packed:
        packed = packed.replace(b"\r\n", b"\n")
    lines: list[str | bytes]
    try:
        lines = [line for line in packed.decode().split("\n", most + 2) if line.strip(" \t\r")]
    except UnicodeDecodeError:
        lines = [_decoded(line) for line in packed.split(b"\n", most + 2) if line.strip(b" \t\r")]
    if len(lines) > most:
        raise Refused(Code.TOO_LARGE, f"the body has more than {most} lines (Limits.FrameMessages); split it")
    return lines


def _decoded(data: bytes | bytearray) -> str | bytes:
    """Return the text, or the bytes if they are no UTF-8."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return bytes(data)


def _messages(payloads: list[str | bytes], fields: dict[str, Any]) -> list[Message]:
    if not fields and bytes not in map(type, payloads):
        return cast(list[Message], list(map(FastMessage, repeat(None), cast(list[str], payloads))))
    return [
        Message(payload=payload, **fields)
        if isinstance(payload, str)
        else Message(payload=b64encode(payload).decode(), encoding="base64", **fields)
        for payload in payloads
    ]
